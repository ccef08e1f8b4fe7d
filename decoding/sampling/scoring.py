"""What a mode asks of a model: scores for the token after an answer."""

from collections.abc import Generator, Sequence
from itertools import chain
from typing import Protocol, TypeVar

import numpy as np

from decoding.protocol import Context, Extension, Logits
from decoding.sampling.tokens import common_length, settled_length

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

    def __init__(
        self, context: Context, prompt: Sequence[int], spare: Context | None = None
    ) -> None:
        """`spare` gets a copy of the prompt's cache, which a sliding window will overwrite.
        That waits until the first token is out."""
        self._context = context
        self._prompt = prompt
        self._spare = spare

    def _tokens_from(self, start: int, answer: Sequence[int]) -> list[int]:
        """A draft may lack some of the target's tokens. It guesses on without them."""
        tokens = chain(self._prompt[start:], answer[max(start - len(self._prompt), 0) :])
        known = self._context.runner.vocab_size
        return [token if token < known else 0 for token in tokens]

    def extension(self, answer: Sequence[int], count: int) -> Extension:
        context, length = self._context, len(self._prompt) + len(answer)
        if self._spare and answer and len(context.tokens) >= len(self._prompt):
            if context.can_copy(len(self._prompt)):
                self._spare.copy(context, len(self._prompt))
            self._spare = None
        start = settled_length(len(context.tokens), length)
        shared = start + common_length(context.tokens[start:], self._tokens_from(start, answer))
        if (shared := min(shared, length - count)) < len(context.tokens):
            context.rewind(shared)
        return Extension(context, self._tokens_from(len(context.tokens), answer), count)

    def predict(self, answer: Sequence[int], count: int = 1) -> Steps[list[Prediction]]:
        (logits,) = yield [self.extension(answer, count)]
        return [Prediction(row) for row in logits]
