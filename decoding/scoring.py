"""What a mode asks of a model: scores for the token after an answer."""

from collections.abc import Generator, Sequence
from typing import Protocol, TypeVar

import numpy as np

from decoding.prefixes import common_length
from decoding.protocol import Context, Extension, Logits

Result = TypeVar("Result")

# A computation that yields the extensions it needs, and is sent their logits by the engine.
Steps = Generator[list[Extension], list[Logits], Result]


def log_normaliser(logits: Logits) -> np.float32:
    peak = logits.max()
    return np.float32(peak + np.log(np.exp(logits - peak).sum()))


def log_softmax(logits: Logits) -> Logits:
    return logits - log_normaliser(logits)


class Prediction:
    """What is known about one position before any sampling setting applies."""

    def __init__(self, logits: Logits, negative_logits: Logits | None = None) -> None:
        self.logits = logits
        self.negative_logits = negative_logits

    @property
    def scores(self) -> Logits:
        """What to sample from."""
        return self.logits


class Scorer(Protocol):
    def predict(self, answer: Sequence[int], count: int = 1) -> Steps[list[Prediction]]:
        """Predictions for the last `count` positions, the final one being after `answer`."""


class ContextScorer:
    """A prompt in a context. It rewinds by itself to wherever the answer has changed."""

    def __init__(self, context: Context, prompt: Sequence[int]) -> None:
        self._context = context
        self._prompt = self._readable(prompt)

    def _readable(self, tokens: Sequence[int]) -> list[int]:
        """A draft may lack some of the target's tokens. It guesses on without them."""
        known = self._context.runner.vocab_size
        if max(tokens, default=0) < known:
            return list(tokens)
        return [token if token < known else 0 for token in tokens]

    def extension(self, answer: Sequence[int], count: int) -> Extension:
        wanted, context = self._prompt + self._readable(answer), self._context
        shared = min(common_length(context.tokens, wanted), len(wanted) - count)
        if shared < len(context.tokens):
            context.rewind(shared)
        return Extension(context, wanted[len(context.tokens) :], count)

    def predict(self, answer: Sequence[int], count: int = 1) -> Steps[list[Prediction]]:
        (logits,) = yield [self.extension(answer, count)]
        return [Prediction(row) for row in logits]
