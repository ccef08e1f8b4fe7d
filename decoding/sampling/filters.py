"""The stages that cut unlikely tokens. Each returns the places of the candidates that it keeps."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from decoding.protocol import Logits
from decoding.sampling import noise
from decoding.sampling.stages import StageList
from decoding.sampling.tokens import Tokens

Probabilities = NDArray[np.float64]
Places = NDArray[np.int64]

FILTERS: StageList[Places] = StageList()  # these follow the temperature and top-k
STRIPES = 512


@dataclass(frozen=True)
class Candidates:
    """The tokens that may still be sampled at one position."""

    tokens: Tokens
    probabilities: Probabilities  # after the temperature; they sum to 1
    scores: Logits  # of the whole vocabulary, before the temperature
    index: int  # of the position in the answer

    def only(self, places: Places) -> "Candidates":
        weights = self.probabilities[places]
        return Candidates(self.tokens[places], weights / weights.sum(), self.scores, self.index)

    def probability(self, token: int) -> float:
        return float(self.probabilities[self.tokens == token].sum())


def top_k(scores: Logits, k: int) -> Places:
    """The `k` highest scores and their ties, without sorting the vocabulary."""
    floor = -np.inf
    if k <= STRIPES <= len(scores):
        # The k-th highest of the stripes' maxima is at most the k-th highest score.
        maxima = scores[: len(scores) // STRIPES * STRIPES].reshape(-1, STRIPES).max(axis=0)
        floor = np.partition(maxima, -k)[-k]
    places = np.flatnonzero(scores >= floor)
    if len(places) <= k:
        return places
    contenders = scores[places]
    return places.compress(contenders >= np.partition(contenders, -k)[-k])


def ranked(scores: Logits, count: int) -> Places:
    """The places of the `count` highest scores, highest first."""
    places = top_k(scores, count)
    return places[np.argsort(-scores[places], kind="stable")[:count]]


def _until_mass(order: Places, probabilities: Probabilities, mass: float) -> Places:
    return order[: np.searchsorted(np.cumsum(probabilities[order]), mass) + 1]


@FILTERS.add("top_n_sigma", off=0)
def within_deviations(candidates: Candidates, *, top_n_sigma: float) -> Places:
    """Scores within so many standard deviations of the highest (Tang et al. 2024)."""
    scores = candidates.scores
    deviation = scores[np.isfinite(scores)].std(dtype=np.float64)
    return np.flatnonzero(scores[candidates.tokens] >= scores.max() - top_n_sigma * deviation)


@FILTERS.add("top_p", off=1)
def nucleus(candidates: Candidates, *, top_p: float) -> Places:
    """The fewest likeliest tokens that hold `top_p` (Holtzman et al. 2019)."""
    probabilities = candidates.probabilities
    # All the tokens under this floor together hold less than what is cut, so they need no sorting.
    places = np.flatnonzero(probabilities >= (1 - top_p) / len(probabilities) / 2)
    return _until_mass(places[np.argsort(-probabilities[places])], probabilities, top_p)


@FILTERS.add("min_p", off=0)
def near_the_top(candidates: Candidates, *, min_p: float) -> Places:
    """Tokens at least `min_p` times as likely as the likeliest (Nguyen et al. 2024)."""
    return np.flatnonzero(candidates.probabilities >= min_p * candidates.probabilities.max())


@FILTERS.add("typical_p", off=1)
def typical(candidates: Candidates, *, typical_p: float) -> Places:
    """Tokens whose surprise is nearest the entropy, up to `typical_p` (Meister et al. 2022)."""
    probabilities = candidates.probabilities
    surprise = -np.log(np.maximum(probabilities, np.finfo(np.float64).tiny))
    distance = np.abs(surprise - (probabilities * surprise).sum())
    last = _until_mass(np.argsort(distance), probabilities, typical_p)[-1]
    return np.flatnonzero(distance <= distance[last])


@FILTERS.add("xtc", off=0)
def exclude_top_choices(
    candidates: Candidates, *, xtc_probability: float, xtc_threshold: float, seed: int
) -> Places:
    """Weidmann 2024: at times, of the tokens that reach the threshold, only the last stays."""
    probabilities = candidates.probabilities
    (coin,) = noise.uniform(seed, candidates.index, np.array([0]), noise.Purpose.XTC)
    likely = probabilities[(probabilities >= xtc_threshold) & (coin < xtc_probability)]
    return np.flatnonzero(probabilities <= likely.min(initial=1))


@FILTERS.add("mirostat", off=0)
class Mirostat:
    """Mirostat v2 (Basu et al. 2021): keeps tokens under a surprise that it steers as it goes."""

    def __init__(self, *, mirostat_tau: float, mirostat_eta: float) -> None:
        self._target, self._rate = mirostat_tau, mirostat_eta
        self._allowed_bits = 2 * mirostat_tau  # the paper's mu

    def __call__(self, candidates: Candidates) -> Places:
        least = min(2.0 ** -max(self._allowed_bits, 0), candidates.probabilities.max())
        return np.flatnonzero(candidates.probabilities >= least)

    def observe(self, token: int, candidates: Candidates) -> None:
        # A forced token may have been cut. It then counts as just too surprising.
        chance = candidates.probability(token)
        surprise = -np.log2(chance) if chance else max(self._allowed_bits, 0)
        self._allowed_bits -= self._rate * (surprise - self._target)
