"""One thread that advances the engine for all calls, so that no call needs a thread of its own."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from decoding.protocol import log
from decoding_lab.backends import Backend, Run

PAUSE_AFTER_FAILURE = 0.5  # seconds


@dataclass(eq=False)
class _Watch:
    """A call that waits."""

    backend: Backend
    runs: Sequence[Run]
    wake: Callable[[], object]
    wants_progress: bool
    seen: int = 0


class Pump:
    """Advances the back ends while any call waits, and wakes the calls that have news."""

    def __init__(self) -> None:
        self._watches: list[_Watch] = []
        self._work_to_do = threading.Condition()
        # One for good: each new thread would bring an OpenMP pool and a malloc arena of its own.
        threading.Thread(target=self._work, daemon=True).start()

    def watch(
        self,
        backend: Backend,
        runs: Sequence[Run],
        wake: Callable[[], object],
        wants_progress: bool,
    ) -> None:
        """`wake` is called when all of `runs` are done, and perhaps whenever they grow."""
        with self._work_to_do:
            self._watches.append(_Watch(backend, runs, wake, wants_progress))
            self._work_to_do.notify()

    def _work(self) -> None:
        while True:
            with self._work_to_do:
                self._work_to_do.wait_for(lambda: self._watches)
            try:
                self._step()
            except Exception:  # with this thread gone, every later call would hang
                log.exception("The engine failed between two passes")
                time.sleep(PAUSE_AFTER_FAILURE)

    def _step(self) -> None:
        watches = self._watches[:]
        for backend in {id(watch.backend): watch.backend for watch in watches}.values():
            backend.advance()
        finished = {watch for watch in watches if all(run.is_done for run in watch.runs)}
        for watch in watches:
            progress = sum(run.progress + run.is_done for run in watch.runs)
            if watch in finished or (watch.wants_progress and progress > watch.seen):
                watch.seen = progress
                watch.wake()
        with self._work_to_do:
            self._watches = [watch for watch in self._watches if watch not in finished]
