"""The contexts of finished jobs, for later ones to start from."""

from collections.abc import Iterator
from dataclasses import dataclass

from decoding.engine.job import Job
from decoding.protocol import Context

KEPT_JOBS = 32


@dataclass(eq=False)
class _Entry:
    prompt: list[int]
    contexts: list[Context]
    spares: list[Context]
    cache_tokens: int

    def leads_to(self, later: "_Entry") -> bool:
        length = len(self.prompt)
        return length < len(later.prompt) and later.prompt[:length] == self.prompt


class KeptContexts:
    def __init__(self, most_tokens: int) -> None:
        """The last job's contexts are kept even past `most_tokens`."""
        self._entries: list[_Entry] = []  # newest last
        self._most_tokens = most_tokens

    def __iter__(self) -> Iterator[Context]:
        return (context for entry in self._entries for context in entry.contexts)

    @property
    def cache_tokens(self) -> int:
        return sum(entry.cache_tokens for entry in self._entries)

    def may_go(self, context: Context) -> bool:
        """Whether a job that continues `context` may have it for its own."""
        return any(context in e.contexts and context not in e.spares for e in self._entries)

    def add(self, job: Job) -> None:
        entry = _Entry(list(job.prompt), job.contexts, job.spares, job.cache_tokens)
        job.contexts, job.spares = [], []
        # So a chat holds two turns however long it grows. An edit needs the one before the last.
        for earlier in [other for other in self._entries if other.leads_to(entry)][:-1]:
            self._drop(earlier)
        self._entries.append(entry)
        self.trim(max(self._most_tokens, entry.cache_tokens))

    def trim(self, room: int) -> None:
        for emptied in [e for e in self._entries if not any(c.tokens for c in e.contexts)]:
            self._drop(emptied)
        while self._entries and (self.cache_tokens > room or len(self._entries) > KEPT_JOBS):
            self._drop(self._entries[0])

    def _drop(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        for context in entry.contexts:
            context.close()
