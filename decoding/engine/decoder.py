"""Puts the modes of a task together, as a job for the scheduler."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial

from decoding import speculative, standard
from decoding.engine.job import Job
from decoding.engine.task import Speculation, Task
from decoding.engine.timing import PassTimer
from decoding.protocol import Runner
from decoding.sampling.answer import Answer
from decoding.sampling.sampler import Sampler
from decoding.sampling.scoring import ModelChoice, PromptContext, Scorer, Steps
from decoding.speculation.draft_length import CostLength, DraftLength, HeuristicLength
from decoding.speculation.drafters import Drafter, LookupDrafter, ModelDrafter
from decoding.speculation.verification import RULES


def make_job(
    task: Task,
    runners: Mapping[str, Runner],
    timer: PassTimer,
    is_last: Callable[[int], bool],
    caller: Hashable = None,
) -> tuple[Job, Answer]:
    """`runners` are the loaded models, by name. With no `caller`, the job is a caller by itself."""
    sampler = Sampler(task.sampling, task.prompt, task.processors)
    answer = Answer(sampler, task.max_tokens, is_last, task.alternatives, timer.clock)
    own = {name: runners[name] for name in task.model_names}
    return Job(partial(_decode, timer, task, answer), own, task, caller), answer


def _decode(timer: PassTimer, task: Task, answer: Answer, job: Job) -> Steps[None]:
    target = _scorer(task, task.target, job)
    drafter = _drafter(task, answer, job)
    if task.starts_warm:
        yield from target.predict([])
        yield from drafter.prepare([])
        answer.restart_timing()
        job.first_read = None
    yield from standard.force_prefix(target, answer, task.prefix)
    if speculation := task.speculation:
        length = _draft_length(speculation, timer, job.target)
        yield from speculative.decode(
            target, answer, drafter, length, RULES[speculation.verification]
        )
    else:
        yield from standard.decode(target, answer)


def _scorer(task: Task, model: ModelChoice, job: Job) -> Scorer:
    def read(prompt: Sequence[int], reader: ModelChoice) -> PromptContext:
        context = job.open(reader, len(prompt) + task.max_tokens)
        spare = job.open(reader, len(prompt), is_spare=True) if task.copies_prompt else None
        return PromptContext(context, prompt, spare)

    own = read(task.prompt, model)
    return Scorer(own, [(mode, read(mode.prompt, mode.model or model)) for mode in task.modes])


def _drafter(task: Task, answer: Answer, job: Job) -> Drafter:
    speculation = task.speculation
    if not (speculation and speculation.draft):
        return LookupDrafter(task.prompt)
    draft = _scorer(task, speculation.draft, job)
    return ModelDrafter(draft, answer.sampler, job.target.vocab_size, speculation.longest_answer)


def _draft_length(speculation: Speculation, timer: PassTimer, target: Runner) -> DraftLength:
    if speculation.length > 0:
        return DraftLength(speculation.length)
    if speculation.schedule == "heuristic":
        return HeuristicLength()
    return CostLength(partial(timer.costs, target), bool(speculation.draft))
