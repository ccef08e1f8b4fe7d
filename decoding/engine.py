"""Runs every live job's next extension in one pass for each model.

There is no background thread: whoever waits for a job calls `advance`, which moves all jobs on.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from decoding.protocol import Context, Extension, LabError, Logits, Runner
from decoding.scoring import Steps

OpenContext = Callable[[Runner, int, float], Context]


class Job:
    """A mode at work. `cache_tokens` is the most that its target contexts will hold."""

    def __init__(self, mode: Callable[[OpenContext], Steps[None]], cache_tokens: int) -> None:
        self.cache_tokens = cache_tokens
        self.done = False
        self.cancelled = False
        self.error: Exception | None = None
        self.had_company = False
        self.wanted: list[_Wanted] = []
        self._contexts: list[Context] = []
        self._steps = mode(self._open)

    def _open(self, runner: Runner, capacity: int, lora_scale: float) -> Context:
        self._contexts.append(runner.open(capacity, lora_scale))
        return self._contexts[-1]

    def resume(self) -> None:
        """Hand the mode the logits it asked for, and take its next request."""
        try:
            logits = [wanted.logits() for wanted in self.wanted]
            extensions = self._steps.send(logits) if logits else next(self._steps)
            self.wanted = [_Wanted(extension) for extension in extensions]
        except StopIteration:
            self.finish()
        except Exception as error:
            self.finish(error)
        except BaseException:  # Ctrl-C, on whichever thread was advancing
            self.cancelled = True
            raise

    def finish(self, error: Exception | None = None) -> None:
        self.error = error
        self._steps.close()
        for context in self._contexts:
            context.close()
        self.wanted, self._contexts = [], []
        self.done = True


class _Wanted:
    """An extension that may take several passes to serve."""

    def __init__(self, extension: Extension) -> None:
        self.context = extension.context
        self.remaining = len(extension.tokens)
        self._extension = extension
        self._parts: list[Logits] = []

    def piece(self, size: int) -> Extension:
        tokens = self._extension.tokens[-self.remaining :][:size]
        keep = self._extension.keep - (self.remaining - len(tokens))
        return Extension(self.context, tokens, min(max(keep, 0), len(tokens)))

    def receive(self, piece: Extension, logits: Logits) -> None:
        self.remaining -= len(piece.tokens)
        self._parts.append(logits)

    def logits(self) -> Logits:
        return self._parts[0] if len(self._parts) == 1 else np.concatenate(self._parts)


Share = list[tuple[_Wanted, Extension]]


class Engine:
    def __init__(self, runners: Sequence[Runner], cache_size: int, max_batch_size: int) -> None:
        """Earlier `runners` go first. Drafts come before the target, whose pass then serves all."""
        self.cache_size = cache_size
        self._runners = runners
        self._max_batch_size = max_batch_size
        self._waiting: deque[Job] = deque()
        self._live: list[Job] = []
        self._turn = threading.Condition()
        self._is_advancing = False
        self._closed_because: str | None = None

    @property
    def cache_in_use(self) -> int:
        return sum(job.cache_tokens for job in self._live)

    def submit(self, job: Job) -> None:
        if job.cache_tokens > self.cache_size:
            raise LabError(f"{job.cache_tokens} tokens can never fit a cache of {self.cache_size}.")
        with self._turn:
            self._waiting.append(job)
            if self._closed_because and not self._is_advancing:
                self._sweep()

    def cancel(self, job: Job) -> None:
        """The job ends now, or with the pass that is running."""
        with self._turn:
            job.cancelled = not job.done or job.cancelled
            if not self._is_advancing:
                self._sweep()

    def close(self, reason: str) -> None:
        """Every job, now and later, ends with `reason` as its error."""
        with self._turn:
            self._closed_because = reason
            if not self._is_advancing:
                self._sweep()

    def advance(self) -> None:
        """Run one pass, or wait for the one that another thread is running."""
        with self._turn:
            if self._is_advancing:
                self._turn.wait()
                return
            self._is_advancing = True
        try:
            self._admit()
            self._run_pass()
        finally:
            with self._turn:
                self._sweep()
                self._is_advancing = False
                self._turn.notify_all()

    def _sweep(self) -> None:
        for job in [*self._live, *self._waiting]:
            if job.cancelled and not job.done:
                job.finish()
            elif self._closed_because and not job.done:
                job.finish(LabError(self._closed_because))
        self._live = [job for job in self._live if not job.done]
        self._waiting = deque(job for job in self._waiting if not job.done)

    def _admit(self) -> None:
        while self._waiting and len(self._live) < self._max_batch_size:
            if self.cache_in_use + self._waiting[0].cache_tokens > self.cache_size:
                break
            self._live.append(self._waiting.popleft())
            self._live[-1].resume()
        if len(self._live) + len(self._waiting) > 1:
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
            if wanted.remaining and wanted.context.runner is runner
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
            results = runner.run([piece for _, piece in pieces])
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
