"""A lipogram: an answer that avoids one letter."""

from functools import cache
from typing import Any

import torch


@cache
def tokens_with(tokenizer: Any, letter: str) -> torch.Tensor:
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    special = set(tokenizer.all_special_ids)  # the answer must still be able to end
    found = [n for n, text in enumerate(texts) if letter in text.lower() and n not in special]
    return torch.tensor(found, dtype=torch.long)


def no_letter(
    input_ids: torch.Tensor,
    scores: torch.Tensor,
    *,
    tokenizer: Any,
    letter: str = "e",
    strength: float = 10.0,
) -> torch.Tensor:
    """Lowers the score of every token that has the letter."""
    scores[:, tokens_with(tokenizer, letter.lower())] -= strength
    return scores


PROCESSORS = {"no_letter": no_letter}
