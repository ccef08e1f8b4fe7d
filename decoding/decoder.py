"""Puts modes together for a request, and hands the result to the engine."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from decoding import speculative, standard
from decoding.answer import Answer, Clock
from decoding.costs import Costs
from decoding.draft_length import CostLength, DraftLength, HeuristicLength
from decoding.drafters import Drafter, LookupDrafter, ModelDrafter
from decoding.engine import Engine, Job, OpenContext
from decoding.guidance import GuidedScorer
from decoding.protocol import Runner
from decoding.sampling import Sampler, Sampling
from decoding.scoring import ContextScorer, Scorer, Steps
from decoding.verification import RULES


@dataclass(frozen=True)
class Guidance:
    negative_prompt: Sequence[int]
    scale: float


@dataclass(frozen=True)
class Speculation:
    drafter: str
    length: int  # 0 or less follows `schedule`
    schedule: str
    verification: str
    reach: int  # the longest answer that fits the draft model's context
    lora_scale: float = 1.0


@dataclass(frozen=True)
class Task:
    """A request, in tokens."""

    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling
    guidance: Guidance | None = None
    speculation: Speculation | None = None
    prefix: Sequence[int] = ()
    lora_scale: float = 1.0
    alternatives: int = 0

    @property
    def prompts(self) -> list[Sequence[int]]:
        return [self.prompt, self.guidance.negative_prompt] if self.guidance else [self.prompt]

    @property
    def cache_tokens(self) -> int:
        return sum(len(prompt) + self.max_tokens for prompt in self.prompts)


class Decoder:
    def __init__(
        self,
        target: Runner,
        draft: Runner | None,
        cache_size: int,
        max_batch_size: int,
        clock: Clock = time.perf_counter,
    ) -> None:
        self.target = target
        self.draft = draft
        self.clock = clock
        self.engine = Engine([draft, target] if draft else [target], cache_size, max_batch_size)
        self._costs: dict[tuple[str, bool], Costs] = defaultdict(Costs)

    def start(self, task: Task, is_last: Callable[[int], bool]) -> tuple[Job, Answer]:
        sampler = Sampler(task.sampling, task.prompt)
        answer = Answer(sampler, task.max_tokens, is_last, task.alternatives, self.clock)
        job = Job(lambda open_context: self._decode(task, answer, open_context), task.cache_tokens)
        self.engine.submit(job)
        return job, answer

    def _decode(self, task: Task, answer: Answer, open_context: OpenContext) -> Steps[None]:
        def scorer(runner: Runner, lora_scale: float) -> Scorer:
            sides = [
                ContextScorer(
                    open_context(runner, len(prompt) + task.max_tokens, lora_scale), prompt
                )
                for prompt in task.prompts
            ]
            return (
                GuidedScorer(sides[0], sides[1], task.guidance.scale) if task.guidance else sides[0]
            )

        target = scorer(self.target, task.lora_scale)
        yield from standard.force_prefix(target, answer, task.prefix)
        if (speculation := task.speculation) is None:
            yield from standard.decode(target, answer)
            return
        length = self._draft_length(speculation, is_guided=task.guidance is not None)
        drafter: Drafter = LookupDrafter(task.prompt)
        if speculation.drafter == "model":
            assert self.draft is not None
            draft = scorer(self.draft, speculation.lora_scale)
            drafter = ModelDrafter(draft, answer.sampler, self.target.vocab_size, speculation.reach)
        yield from speculative.decode(
            target, answer, drafter, length, RULES[speculation.verification]
        )

    def _draft_length(self, speculation: Speculation, is_guided: bool) -> DraftLength:
        if speculation.length > 0:
            return DraftLength(speculation.length)
        if speculation.schedule == "heuristic":
            return HeuristicLength()
        return CostLength(self._costs[speculation.drafter, is_guided], self.clock)
