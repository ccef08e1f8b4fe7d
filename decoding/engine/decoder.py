"""Puts modes together for a task, and hands the result to the engine."""

import time
from collections.abc import Callable
from functools import partial
from statistics import fmean

from decoding import speculative, standard
from decoding.engine.job import Job
from decoding.engine.scheduler import Engine, Limits
from decoding.engine.task import Speculation, Task
from decoding.protocol import Extension, Logits, Runner
from decoding.sampling.answer import Answer, Clock
from decoding.sampling.sampler import Sampler
from decoding.sampling.scoring import Steps
from decoding.speculation.costs import CostsByLoad
from decoding.speculation.draft_length import CostLength, DraftLength, HeuristicLength
from decoding.speculation.drafters import Drafter, LookupDrafter, ModelDrafter
from decoding.speculation.verification import RULES


class Decoder:
    def __init__(
        self,
        target: Runner,
        draft: Runner | None,
        limits: Limits,
        clock: Clock = time.perf_counter,
    ) -> None:
        self.target = target
        self.draft = draft
        self.clock = clock
        runners = [draft, target] if draft else [target]
        self.engine = Engine(runners, limits, self._timed_pass)
        self.prompt_seconds = 0.0  # the share of all passes' time that went on reading prompts
        self._costs = CostsByLoad()
        self._load = 1  # the contexts in the target's last pass

    def start(self, task: Task, is_last: Callable[[int], bool]) -> tuple[Job, Answer]:
        sampler = Sampler(task.sampling, task.prompt)
        answer = Answer(sampler, task.max_tokens, is_last, task.alternatives, self.clock)
        job = Job(partial(self._decode, task, answer), task.prompt, task.cache_tokens)
        self.engine.submit(job)
        return job, answer

    def _timed_pass(self, runner: Runner, extensions: list[Extension]) -> list[Logits]:
        """Passes that read no prompt tell what drafting and checking cost."""
        started = self.clock()
        logits = runner.run(extensions)
        seconds = self.clock() - started
        widths = [len(extension.tokens) for extension in extensions]
        read = sum(len(e.tokens) for e in extensions if len(e.tokens) > e.keep + 1)
        self.prompt_seconds += seconds * read / sum(widths)
        if runner is self.target:
            self._load = len(extensions)
            if widths == [extension.keep for extension in extensions]:
                self._costs.at(self._load).record_check(round(fmean(widths)) - 1, seconds)
        elif max(widths) <= 2:
            self._costs.at(self._load).record_draft_step(seconds)
        return logits

    def _decode(self, task: Task, answer: Answer, job: Job) -> Steps[None]:
        target = task.scorer(self.target, task.variant, job)
        drafter, speculation = self._drafter(task, answer, job), task.speculation
        if task.starts_warm:
            yield from target.predict([])
            yield from drafter.prepare([])
            answer.start_warm()
        yield from standard.force_prefix(target, answer, task.prefix)
        if speculation is None:
            yield from standard.decode(target, answer)
        else:
            length, verify = self._draft_length(speculation), RULES[speculation.verification]
            yield from speculative.decode(target, answer, drafter, length, verify)

    def _drafter(self, task: Task, answer: Answer, job: Job) -> Drafter:
        speculation = task.speculation
        if not (self.draft and speculation and speculation.drafter == "model"):
            return LookupDrafter(task.prompt)
        draft = task.scorer(self.draft, speculation.variant, job)
        return ModelDrafter(draft, answer.sampler, self.target.vocab_size, speculation.reach)

    def _draft_length(self, speculation: Speculation) -> DraftLength:
        if speculation.length > 0:
            return DraftLength(speculation.length)
        if speculation.schedule == "heuristic":
            return HeuristicLength()
        return CostLength(lambda: self._costs.at(self._load), speculation.drafter == "model")
