"""What each token leaves behind: where it came from, and what it was chosen over."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from decoding.protocol import Logits
from decoding.sampling.filters import ranked
from decoding.sampling.sampler import Distribution, Sampler
from decoding.sampling.scoring import Prediction, log_normaliser

Origin = Literal["target", "draft", "correction", "bonus", "prefix"]
LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks


@dataclass(frozen=True)
class Candidate:
    """One token at one position, as each stage saw it."""

    id: int
    logprob: float
    negative_logprob: float | None
    guided_logprob: float | None
    draft_logprob: float | None
    final_probability: float
    removed_by: str | None


@dataclass(frozen=True)
class Explanation:
    chosen: Candidate
    top: list[Candidate]  # the model's own likeliest
    promoted: list[Candidate]  # not in `top`, but as high after guidance and penalties, or drafted
    entropy: float
    runner_up: int | None
    margin: float | None  # how much the runner-up's score fell short


@dataclass(frozen=True)
class TokenTrace:
    id: int
    origin: Origin
    time: float
    round: int  # the target pass that settled it
    draft_length: int
    rejected: tuple[int, ...]
    explanation: Explanation | None


@dataclass(frozen=True)
class Evidence:
    """All that was known when a token was chosen."""

    prediction: Prediction
    distribution: Distribution
    drafted: int | None = None
    draft_scores: Logits | None = None


def _logprobs(logits: Logits | None, tokens: list[int]) -> list[float] | list[None]:
    if logits is None:
        return [None] * len(tokens)
    values: list[float] = np.fmax(logits[tokens] - log_normaliser(logits), LOWEST_LOGPROB).tolist()
    return values


def _closest_rival(
    token: int, distribution: Distribution, sampler: Sampler, index: int
) -> tuple[int | None, float | None]:
    tokens, temperature = distribution.tokens, sampler.settings.temperature
    if temperature == 0:
        tokens = ranked(distribution.scores, 2)
        standing = distribution.scores[tokens].astype(float)
    else:
        standing = sampler.race(tokens, distribution.probabilities, index) * temperature
    order = np.argsort(-standing, kind="stable")[:2]
    if len(order) < 2 or tokens[order[0]] != token or not np.isfinite(standing[order[1]]):
        return None, None
    return int(tokens[order[1]]), float(standing[order[0]] - standing[order[1]])


def explain(
    token: int, evidence: Evidence, sampler: Sampler, index: int, count: int
) -> Explanation:
    prediction, distribution = evidence.prediction, evidence.distribution
    runner_up, margin = _closest_rival(token, distribution, sampler, index)
    top: list[int] = ranked(prediction.logits, count).tolist()
    others = [*ranked(distribution.scores, count).tolist(), runner_up, evidence.drafted]
    promoted = [t for t in dict.fromkeys(others) if t is not None and t not in top]
    tokens = [token, *top, *promoted]

    shifted = np.maximum(prediction.logits - prediction.logits[top[0]], LOWEST_LOGPROB)
    weights = np.exp(shifted)
    total = weights.sum()
    is_guided = prediction.negative_logits is not None
    columns = zip(
        tokens,
        (shifted[tokens] - np.log(total)).tolist(),
        _logprobs(prediction.negative_logits, tokens),
        _logprobs(prediction.scores if is_guided else None, tokens),
        _logprobs(evidence.draft_scores, tokens),
        map(distribution.probability, tokens),
        map(distribution.removed_by, tokens),
        strict=True,
    )
    chosen, *candidates = (Candidate(*values) for values in columns)
    # einsum, as `dot` would wake numpy's BLAS threads, which then spin on the kernels' cores.
    entropy = float(np.log(total) - np.einsum("i,i", weights, shifted) / total)
    return Explanation(
        chosen, candidates[: len(top)], candidates[len(top) :], entropy, runner_up, margin
    )
