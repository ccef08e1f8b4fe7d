"""The rules that judge a drafted token. Each returns the token that stands at that position."""

from collections.abc import Callable

import numpy as np

from decoding.sampling import noise
from decoding.sampling.sampler import Distribution, Sampler
from decoding.speculation.drafters import Proposal

Verify = Callable[[Proposal, Distribution, Sampler, int], int]


def coupled(proposal: Proposal, target: Distribution, sampler: Sampler, index: int) -> int:
    """Daliri et al. 2024: the target samples as if there were no draft, so the text is the same."""
    return sampler.sample(target, index)


def rejection(proposal: Proposal, target: Distribution, sampler: Sampler, index: int) -> int:
    """Leviathan et al., Chen et al. 2023: keep with chance p/q, or else draw from max(0, p - q)."""
    draft = np.zeros(len(target.scores))
    if proposal.distribution is None:
        draft[proposal.token] = 1
    else:
        draft[proposal.distribution.tokens] = proposal.distribution.probabilities
    seed = sampler.settings.seed
    (draw,) = noise.uniform(seed, index, np.array([proposal.token]), noise.Purpose.ACCEPT)
    if draw * draft[proposal.token] < target.probability(proposal.token):
        return proposal.token
    excess = np.maximum(target.probabilities - draft[target.tokens], 0)
    standing = sampler.race(target.tokens, excess, index, noise.Purpose.RESAMPLE)
    return int(target.tokens[standing.argmax()])


RULES: dict[str, Verify] = {"coupled": coupled, "rejection": rejection}
