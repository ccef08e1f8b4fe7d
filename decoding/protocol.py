"""All that the algorithms and the models know of each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]

UNLIMITED = 1 << 40  # more tokens than any text has
REWIND_TOKENS = 128  # every context that can rewind at all can go back this far


class LabError(Exception):
    """Something that cannot be done as asked. The message names the cause and the remedy."""


def in_brief(cause: object) -> str:
    """What a library or a server said, as one line of a message."""
    return " ".join(str(cause).split())[:400]


@dataclass(frozen=True)
class DynamicRope:
    """A model's own rule for stretching RoPE, more and more as a text outgrows `trained_length`."""

    factor: float
    trained_length: int

    def alpha(self, length: int) -> float:
        return max(self.factor * length / self.trained_length - (self.factor - 1), 1.0)


@dataclass(frozen=True)
class Variant:
    """What, beside its tokens, decides a context's cache."""

    lora_scale: float = 1.0
    ntk_alpha: float = 1.0
    dynamic_rope: DynamicRope | None = None

    def alphas(self, positions: range) -> list[float]:
        if not (rope := self.dynamic_rope):
            return [self.ntk_alpha] * len(positions)
        return [max(self.ntk_alpha, rope.alpha(position + 1)) for position in positions]


class Context(Protocol):
    """A token sequence, and what a model has cached about it."""

    tokens: list[int]

    @property
    def runner(self) -> Runner: ...

    @property
    def variant(self) -> Variant: ...

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens; or all, if their cache is gone."""

    def can_copy(self, length: int) -> bool:
        """Whether another context could start from this one's first `length` tokens."""

    def copy(self, source: Context, length: int) -> None:
        """Start, while empty, from the first `length` tokens of `source`."""

    def take(self, source: Context, length: int) -> None:
        """As `copy`, but may empty `source` where that is quicker."""

    def close(self) -> None:
        """Free the cache."""


@dataclass(frozen=True)
class Extension:
    """Tokens to append to a context. The last `keep` of them give logits."""

    context: Context
    tokens: Sequence[int]
    keep: int


class Runner(Protocol):
    """A model."""

    vocab_size: int
    can_rewind: bool
    pass_tokens: int  # the most tokens that a pass should take; longer input comes in pieces

    def open(self, capacity: int, variant: Variant) -> Context:
        """An empty context with room for `capacity` tokens."""

    def run(self, extensions: Sequence[Extension]) -> list[Logits]:
        """Serve extensions of distinct contexts in one pass: [keep, vocab_size] for each."""
