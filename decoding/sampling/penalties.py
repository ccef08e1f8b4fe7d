"""What changes the scores of particular tokens, before any is cut."""

from collections.abc import Sequence

import numpy as np

from decoding.protocol import Logits
from decoding.sampling.tokens import Tokens, followers

LONGEST_REPEAT, LARGEST_PENALTY = 50, 1e30  # so that DRY's power stays finite


def repetition(scores: Logits, seen: Tokens, penalty: float) -> None:
    """Keskar et al. 2019."""
    old = scores[seen]
    scores[seen] = np.where(old < 0, old * np.float32(penalty), old / np.float32(penalty))


def presence_and_frequency(scores: Logits, answer: Tokens, presence: float, each: float) -> None:
    seen, counts = np.unique(answer, return_counts=True)
    scores[seen] -= presence + each * counts


def dry(
    scores: Logits,
    text: Tokens,
    multiplier: float,
    base: float,
    allowed: int,
    breakers: Sequence[int],
) -> None:
    """Don't Repeat Yourself (Weidmann 2024): a token that would extend a repeat of n tokens loses
    `multiplier * base ** (n - allowed)`. No repeat spans a breaker."""
    penalties = np.zeros_like(scores)
    for matched, tokens in followers(text, LONGEST_REPEAT):
        if text[-matched] in breakers:
            break
        if matched >= allowed:
            penalties[tokens] = min(multiplier * base ** (matched - allowed), LARGEST_PENALTY)
    penalties[list(breakers)] = 0
    scores -= penalties
