"""Runs every live job's next extension in one pass for each model.

There is no background thread: whoever waits for a job calls `advance`, which moves all jobs on.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from decoding.engine.job import Job, Wanted
from decoding.engine.prefix_cache import KeptContexts
from decoding.engine.prefix_reuse import copy_prefixes
from decoding.protocol import Extension, LabError, Logits, Runner

Share = list[tuple[Wanted, Extension]]
RunPass = Callable[[Runner, list[Extension]], list[Logits]]


@dataclass(frozen=True)
class Limits:
    cache_size: int  # tokens, in running and finished jobs together
    kept_tokens: int  # of those, in finished jobs
    max_batch_size: int


class Engine:
    def __init__(self, runners: Sequence[Runner], limits: Limits, run: RunPass) -> None:
        """Earlier `runners` go first. Drafts come before the target, whose pass then serves all."""
        self.cache_size = limits.cache_size
        self.kept = KeptContexts(limits.kept_tokens)
        self._runners = runners
        self._max_batch_size = limits.max_batch_size
        self._run = run
        self._waiting: deque[Job] = deque()
        self._live: list[Job] = []
        self._turn = threading.Condition()
        self._is_advancing = False
        self.closed_because: Exception | None = None

    @property
    def cache_in_use(self) -> int:
        return sum(job.cache_tokens for job in self._live)

    def submit(self, job: Job) -> None:
        if job.cache_tokens > self.cache_size:
            raise LabError(f"{job.cache_tokens} tokens can never fit a cache of {self.cache_size}.")
        with self._turn:
            self._waiting.append(job)
            if self.closed_because:
                self._sweep_if_idle()

    def cancel(self, job: Job) -> None:
        """The job ends now, or with the pass that is running."""
        with self._turn:
            job.cancelled = not job.done or job.cancelled
            self._sweep_if_idle()

    def close(self, reason: Exception) -> None:
        """Every job, now and later, ends with `reason` as its error."""
        with self._turn:
            self.closed_because = reason
            self._sweep_if_idle()

    def forget(self) -> None:
        """Drop the finished jobs' contexts, so that the next job starts cold."""
        with self._turn:
            self._turn.wait_for(lambda: not self._is_advancing)
            self.kept.trim(0)

    def advance(self) -> None:
        """Run one pass, or wait for the one that another thread is running."""
        with self._turn:
            if self._is_advancing:
                self._turn.wait()
                return
            self._is_advancing = True
        try:
            self._admit()
            copy_prefixes(self._live, self.kept)
            self.kept.trim(self.cache_size - self.cache_in_use)
            self._run_pass()
        finally:
            with self._turn:
                self._is_advancing = False
                self._sweep_if_idle()
                self._turn.notify_all()

    def _sweep_if_idle(self) -> None:
        if self._is_advancing:
            return
        for job in [*self._live, *self._waiting]:
            if job.cancelled and not job.done:
                job.finish()
            elif self.closed_because and not job.done:
                job.finish(self.closed_because)
            if job.done and job.contexts:
                self.kept.add(job)
                if job.error:  # perhaps for lack of memory
                    self.kept.trim(0)
        self._live = [job for job in self._live if not job.done]
        self._waiting = deque(job for job in self._waiting if not job.done)

    def _admit(self) -> None:
        while self._waiting and len(self._live) < self._max_batch_size:
            if self.cache_in_use + self._waiting[0].cache_tokens > self.cache_size:
                break
            self._live.append(self._waiting.popleft())
            self._live[-1].resume()
        if len(self._live) > 1 or (self._live and self._waiting):
            with self._turn:
                for job in [*self._live, *self._waiting]:
                    job.had_company = True

    def _run_pass(self) -> None:
        for runner in self._runners:
            if shares := self._fill_pass(runner):
                self._serve(runner, shares)
                return

    def _fill_pass(self, runner: Runner) -> dict[Job, Share]:
        """The shortest extensions first, so that a long prompt never stalls a running answer."""
        asked = [
            (job, wanted)
            for job in self._live
            for wanted in job.wanted
            if wanted.remaining and not wanted.is_new and wanted.context.runner is runner
        ]
        shares: dict[Job, Share] = {}
        room = runner.pass_tokens
        for job, wanted in sorted(asked, key=lambda pair: pair[1].remaining):
            if room:
                piece = wanted.piece(room)
                shares.setdefault(job, []).append((wanted, piece))
                room -= len(piece.tokens)
        return shares

    def _serve(self, runner: Runner, shares: dict[Job, Share]) -> None:
        pieces = [pair for share in shares.values() for pair in share]
        try:
            results = self._run(runner, [piece for _, piece in pieces])
        except Exception as error:
            for job, share in shares.items():
                if len(shares) == 1:
                    job.finish(error)
                else:  # one by one, so that only the job at fault ends
                    self._serve(runner, {job: share})
            return
        for (wanted, piece), logits in zip(pieces, results, strict=True):
            wanted.receive(piece, logits)
        for job in shares:
            if not any(wanted.remaining for wanted in job.wanted):
                job.resume()
