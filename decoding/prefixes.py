"""Work that is done once: a new context starts from the longest prefix that another has cached."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from decoding.protocol import Context

# Finished jobs' contexts are kept within these bounds, so that memory stays flat. The last job's
# are kept whatever their size.
KEPT_JOBS, KEPT_TOKENS = 32, 8192


def common_length(one: list[int], other: list[int]) -> int:
    most = min(len(one), len(other))
    if one[:most] == other[:most]:
        return most
    return bisect_left(range(most), True, key=lambda n: one[: n + 1] != other[: n + 1])


def are_alike(one: Context, other: Context) -> bool:
    """Whether the same tokens give both the same cache."""
    return one.runner is other.runner and one.variant == other.variant


def best_source(
    context: Context, tokens: list[int], sources: Iterable[Context]
) -> tuple[int, Context | None]:
    """How many of `tokens` can be copied into `context`, and from where."""
    offers = (
        (length, source)
        for source in sources
        if are_alike(source, context)
        and (length := common_length(tokens, source.tokens))
        and source.can_copy(length)
    )
    return max(offers, key=lambda offer: offer[0], default=(0, None))


class KeptContexts:
    """The contexts of finished jobs, newest last."""

    def __init__(self) -> None:
        self._jobs: deque[tuple[Sequence[Context], int]] = deque()
        self.cache_tokens = 0

    def __iter__(self) -> Iterator[Context]:
        return (context for contexts, _ in self._jobs for context in contexts)

    def add(self, contexts: Sequence[Context], cache_tokens: int) -> None:
        self._jobs.append((contexts, cache_tokens))
        self.cache_tokens += cache_tokens
        self.trim(max(KEPT_TOKENS, cache_tokens))

    def trim(self, room: int) -> None:
        while self._jobs and (self.cache_tokens > room or len(self._jobs) > KEPT_JOBS):
            contexts, cache_tokens = self._jobs.popleft()
            self.cache_tokens -= cache_tokens
            for context in contexts:
                context.close()
