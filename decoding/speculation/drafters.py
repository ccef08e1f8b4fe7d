"""Who guesses the next tokens: a smaller model, or the context itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from decoding.protocol import Logits
from decoding.sampling.sampler import Distribution, Sampler
from decoding.sampling.scoring import Scorer, Steps, log_normaliser
from decoding.sampling.tokens import GrowingText, followers

LONGEST_MATCH = 16


@dataclass(frozen=True)
class Proposal:
    token: int
    confidence: float  # a first guess at its chance of being kept
    distribution: Distribution | None = None  # what it was drawn from; None for a copy
    scores: Logits | None = None

    @property
    def is_copied(self) -> bool:
        return self.distribution is None


class Drafter(Protocol):
    def prepare(self, answer: Sequence[int]) -> Steps[None]:
        """Read the prompt."""

    def propose(self, answer: Sequence[int]) -> Steps[Proposal | None]:
        """A guess at the token after `answer`, if there is one."""


class ModelDrafter:
    """Samples a draft model with the target's settings and noise."""

    def __init__(self, draft: Scorer, sampler: Sampler, vocab_size: int, reach: int) -> None:
        """`vocab_size` is the target's; `reach` is the longest answer that the draft can read."""
        self._draft = draft
        self._sampler = sampler
        self._vocab_size = vocab_size
        self._reach = reach

    def prepare(self, answer: Sequence[int]) -> Steps[None]:
        if len(answer) <= self._reach:
            yield from self._draft.predict(answer)

    def propose(self, answer: Sequence[int]) -> Steps[Proposal | None]:
        if len(answer) > self._reach:
            return None
        (prediction,) = yield from self._draft.predict(answer)
        scores = prediction.scores[: self._vocab_size]
        if missing := self._vocab_size - len(scores):
            scores = np.pad(scores, (0, missing), constant_values=-np.inf)
        distribution = self._sampler.distribution(scores, answer)
        token = self._sampler.sample(distribution, len(answer))
        confidence = np.exp(distribution.scores[token] - log_normaliser(distribution.scores))
        return Proposal(token, float(confidence), distribution, scores)


class LookupDrafter:
    """Finds the longest earlier match of the text's end, and proposes what followed it."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self._text = GrowingText(prompt)

    def prepare(self, answer: Sequence[int]) -> Steps[None]:
        yield from ()

    def propose(self, answer: Sequence[int]) -> Steps[Proposal | None]:
        yield from ()
        if not (matches := list(followers(self._text.with_answer(answer), LONGEST_MATCH))):
            return None
        matched, tokens = matches[-1]
        # As measured on chat answers: even a long match often ends at its next token.
        return Proposal(int(tokens[-1]), 0.9 * matched**2 / (matched**2 + 5))
