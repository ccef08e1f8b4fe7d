"""All that the algorithms and the models know of each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]


class LabError(Exception):
    """Something that cannot be done as asked. The message names the cause and the remedy."""


class Context(Protocol):
    """A token sequence, and what a model has cached about it."""

    tokens: list[int]

    @property
    def runner(self) -> Runner: ...

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens."""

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

    def open(self, capacity: int, lora_scale: float = 1.0) -> Context:
        """An empty context with room for `capacity` tokens."""

    def run(self, extensions: Sequence[Extension]) -> list[Logits]:
        """Serve extensions of distinct contexts in one pass: [keep, vocab_size] for each."""
