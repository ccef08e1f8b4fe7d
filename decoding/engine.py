"""Runs every live job's next extension in one pass for each model.

There is no background thread: whoever waits for a job calls `advance`, which moves all jobs on.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence

from decoding.job import Job, Wanted
from decoding.prefixes import KeptContexts, are_alike, best_source, common_length
from decoding.protocol import Extension, LabError, Logits, Runner

WORTH_WAITING = 8  # tokens of a prefix that another job is about to compute

Share = list[tuple[Wanted, Extension]]
RunPass = Callable[[Runner, list[Extension]], list[Logits]]


class Engine:
    def __init__(
        self, runners: Sequence[Runner], cache_size: int, max_batch_size: int, run: RunPass
    ) -> None:
        """Earlier `runners` go first. Drafts come before the target, whose pass then serves all."""
        self.cache_size = cache_size
        self.kept = KeptContexts()
        self._runners = runners
        self._max_batch_size = max_batch_size
        self._run = run
        self._waiting: deque[Job] = deque()
        self._live: list[Job] = []
        self._turn = threading.Condition()
        self._is_advancing = False
        self._closed_because: Exception | None = None

    @property
    def cache_in_use(self) -> int:
        return sum(job.cache_tokens for job in self._live)

    @property
    def batch_size(self) -> int:
        return len(self._live)

    def submit(self, job: Job) -> None:
        if job.cache_tokens > self.cache_size:
            raise LabError(f"{job.cache_tokens} tokens can never fit a cache of {self.cache_size}.")
        with self._turn:
            self._waiting.append(job)
            if self._closed_because:
                self._sweep_if_idle()

    def cancel(self, job: Job) -> None:
        """The job ends now, or with the pass that is running."""
        with self._turn:
            job.cancelled = not job.done or job.cancelled
            self._sweep_if_idle()

    def close(self, reason: Exception) -> None:
        """Every job, now and later, ends with `reason` as its error."""
        with self._turn:
            self._closed_because = reason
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
            self._copy_prefixes()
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
            elif self._closed_because and not job.done:
                job.finish(self._closed_because)
            if job.done and job.contexts:
                self.kept.add(job.contexts, job.cache_tokens)
                job.contexts = []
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

    def _copy_prefixes(self) -> None:
        """A new context takes what is cached, or waits for another that will soon have more."""
        for job, wanted in [(j, w) for j in self._live for w in j.wanted if w.is_new]:
            if job.done:
                continue
            context, asked = wanted.context, wanted.extension
            tokens = list(asked.tokens[: len(asked.tokens) - max(asked.keep, 1)])
            sources = [*(c for other in self._live for c in other.contexts), *self.kept]
            length, source = best_source(context, tokens, sources)
            if any(
                common_length(tokens, [*other.context.tokens, *other.piece(other.remaining).tokens])
                >= length + WORTH_WAITING
                for other in (w for j in self._live for w in j.wanted)
                if not other.is_new
                and other.remaining >= WORTH_WAITING
                and are_alike(other.context, context)
            ):
                continue
            wanted.is_new = False
            if source is None:
                continue
            try:
                context.copy(source, length)
            except Exception as error:
                job.finish(error)
                continue
            wanted.remaining -= length
            if context is job.contexts[0]:
                job.copied_tokens = length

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
