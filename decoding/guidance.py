"""Classifier-free guidance (Sanchez et al. 2023): two contexts that look like one."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from decoding.protocol import Logits
from decoding.sampling.scoring import ContextScorer, Prediction, Steps, log_softmax


class GuidedPrediction(Prediction):
    negative_logits: Logits

    def __init__(self, logits: Logits, negative_logits: Logits, scale: float) -> None:
        super().__init__(logits, negative_logits)
        self._scale = scale

    @cached_property
    def scores(self) -> Logits:
        # The paper's `u + scale * (c - u)`, plus the constant that keeps the logits' own level.
        # The repetition penalty depends on that level, so equal contexts then change nothing.
        contrast = log_softmax(self.logits) - log_softmax(self.negative_logits)
        return self.logits + np.float32(self._scale - 1) * contrast


class GuidedScorer:
    def __init__(self, positive: ContextScorer, negative: ContextScorer, scale: float) -> None:
        self._sides = (positive, negative)
        self._scale = scale

    def predict(self, answer: Sequence[int], count: int = 1) -> Steps[list[Prediction]]:
        positive, negative = yield [side.extension(answer, count) for side in self._sides]
        return [
            GuidedPrediction(logits, negative_logits, self._scale)
            for logits, negative_logits in zip(positive, negative, strict=True)
        ]
