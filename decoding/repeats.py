"""Where a text's end has occurred before."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int64]


def followers(text: Tokens, longest: int) -> Iterator[tuple[int, Tokens]]:
    """For n = 1, 2, …: the tokens that followed earlier copies of the last n, oldest first."""
    places = np.arange(1, len(text))
    for matched in range(1, min(longest, len(text) - 1) + 1):
        places = places[places >= matched]
        places = places[text[places - matched] == text[-matched]]
        if not len(places):
            return
        yield matched, text[places]
