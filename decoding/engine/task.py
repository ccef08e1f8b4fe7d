"""A request, in tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from decoding.engine.job import Job
from decoding.guidance import GuidedScorer
from decoding.protocol import UNLIMITED, Runner, Variant
from decoding.sampling.sampler import Sampling
from decoding.sampling.scoring import ContextScorer, Scorer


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
    variant: Variant = field(default_factory=Variant)


@dataclass(frozen=True)
class Task:
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling
    guidance: Guidance | None = None
    speculation: Speculation | None = None
    prefix: Sequence[int] = ()
    variant: Variant = field(default_factory=Variant)
    alternatives: int = 0
    starts_warm: bool = False  # its timing starts once the prompt is read
    most_cached: int = UNLIMITED  # tokens in a context, where a window slides
    keeps_prompt: bool = False  # in contexts of its own, for a retry or an edit to copy

    @property
    def prompts(self) -> list[Sequence[int]]:
        return [self.prompt, self.guidance.negative_prompt] if self.guidance else [self.prompt]

    @property
    def cache_tokens(self) -> int:
        copies = 2 if self.keeps_prompt else 1
        return copies * sum(
            min(len(prompt) + self.max_tokens, self.most_cached) for prompt in self.prompts
        )

    @property
    def may_slide(self) -> bool:
        return max(map(len, self.prompts)) + self.max_tokens > self.most_cached

    def scorer(self, runner: Runner, variant: Variant, job: Job) -> Scorer:
        def side(prompt: Sequence[int]) -> ContextScorer:
            context = job.open(runner, len(prompt) + self.max_tokens, variant)
            spare = (
                job.open(runner, len(prompt), variant, spare=True) if self.keeps_prompt else None
            )
            return ContextScorer(context, prompt, spare)

        sides = list(map(side, self.prompts))
        return GuidedScorer(sides[0], sides[1], self.guidance.scale) if self.guidance else sides[0]
