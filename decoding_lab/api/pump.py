"""One thread that advances the engine for all calls, so that no call needs a thread of its own."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from decoding_lab.backends.protocol import Backend, Run


@dataclass(eq=False)
class _Watch:
    backend: Backend
    runs: Sequence[Run]
    wake: Callable[[], object]
    wants_progress: bool
    seen: int = 0


class Pump:
    def __init__(self) -> None:
        self._watches: list[_Watch] = []
        self._lock = threading.Lock()

    def watch(
        self,
        backend: Backend,
        runs: Sequence[Run],
        wake: Callable[[], object],
        wants_progress: bool,
    ) -> None:
        """`wake` is called when all of `runs` are done, and perhaps whenever they grow."""
        with self._lock:
            self._watches.append(_Watch(backend, runs, wake, wants_progress))
            if len(self._watches) == 1:
                threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._lock:
                watches = self._watches[:]
            for backend in {id(watch.backend): watch.backend for watch in watches}.values():
                backend.advance()
            finished = {watch for watch in watches if all(run.is_done for run in watch.runs)}
            for watch in watches:
                progress = sum(run.progress + run.is_done for run in watch.runs)
                if watch in finished or (watch.wants_progress and progress > watch.seen):
                    watch.seen = progress
                    watch.wake()
            with self._lock:
                self._watches = [watch for watch in self._watches if watch not in finished]
                if not self._watches:
                    return
