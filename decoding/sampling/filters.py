"""The rules that cut unlikely tokens. Each returns the places of the tokens that it keeps."""

import numpy as np
from numpy.typing import NDArray

from decoding.protocol import Logits

Probabilities = NDArray[np.float64]
Places = NDArray[np.int64]

STRIPES = 512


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


def top_p(probabilities: Probabilities, mass: float) -> Places:
    """The fewest likeliest tokens that hold `mass` (Holtzman et al. 2019)."""
    # All the tokens under this floor together hold less than what is cut, so they need no sorting.
    places = np.flatnonzero(probabilities >= (1 - mass) / len(probabilities) / 2)
    return _until_mass(places[np.argsort(-probabilities[places])], probabilities, mass)


def min_p(probabilities: Probabilities, share: float) -> Places:
    """Tokens at least `share` as likely as the likeliest (Nguyen et al. 2024)."""
    return np.flatnonzero(probabilities >= share * probabilities.max())


def typical_p(probabilities: Probabilities, mass: float) -> Places:
    """Tokens with a surprise nearest the entropy, until they hold `mass` (Meister et al. 2022)."""
    surprise = -np.log(np.maximum(probabilities, np.finfo(np.float64).tiny))
    distance = np.abs(surprise - (probabilities * surprise).sum())
    last = _until_mass(np.argsort(distance), probabilities, mass)[-1]
    return np.flatnonzero(distance <= distance[last])


def top_n_sigma(scores: Logits, count: float) -> Places:
    """Scores within `count` standard deviations of the highest (Tang et al. 2024)."""
    deviation = scores[np.isfinite(scores)].std(dtype=np.float64)
    return np.flatnonzero(scores >= scores.max() - count * deviation)


def xtc(probabilities: Probabilities, threshold: float) -> Places:
    """Exclude Top Choices (Weidmann 2024): of those that reach `threshold`, only the last stays."""
    likely = probabilities[probabilities >= threshold]
    return np.flatnonzero(probabilities <= likely.min(initial=1))


def mirostat(probabilities: Probabilities, bits: float) -> Places:
    """Mirostat v2 (Basu et al. 2021): tokens with at most `bits` of surprise, or the likeliest."""
    return np.flatnonzero(probabilities >= min(2.0 ** -max(bits, 0), probabilities.max()))


# In the order they apply, after top-k: (setting, the value that turns it off, rule).
FILTERS = (("top_p", 1.0, top_p), ("min_p", 0.0, min_p), ("typical_p", 1.0, typical_p))
