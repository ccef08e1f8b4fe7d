"""Runs one short request in each mode."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from decoding.engine.task import Task
from decoding.protocol import LabError
from decoding_lab.backends.built_in.planning import make_plan
from decoding_lab.backends.streams import interleave
from decoding_lab.lab import Lab, built_in
from decoding_lab.records import Record
from decoding_lab.settings.request import Request
from decoding_lab.settings.validation import parse

# It ends as it began, so that lookup has something to draft.
PROMPT = (
    "The keeper of the lighthouse climbed the stairs at dusk, lit the lamp and wrote the weather "
    "in his book. One night a boat came. The keeper of the lighthouse"
)
GREEDY: dict[str, Any] = {
    "prompt": PROMPT, "with_prompt": False, "preset": "neutral", "temperature": 0, "seed": 1,
    "max_new_tokens": 20, "ignore_eos": True, "top_logprobs": 5,
}  # fmt: skip
SAMPLED = GREEDY | {"temperature": 0.7, "top_k": 40}
GUIDED = SAMPLED | {"guidance_scale": 1.5, "negative_prompt": "A dull day at the office. The"}
SPECULATIVE = {"speculative_sampling": True, "draft_k": 3}


@dataclass(frozen=True)
class Trial:
    name: str
    request: dict[str, Any]
    same_as: str | None = None  # the trial whose tokens this one must give


@dataclass(frozen=True)
class Answer:
    trial: Trial
    task: Task
    record: Record


@dataclass(frozen=True)
class Outcome:
    name: str
    answers: list[Answer] = field(default_factory=list)
    tokens_per_second: float | None = None
    refusal: str | None = None  # why this model does not offer the mode


def _trials(lab: Lab) -> Iterator[Trial]:
    setup = built_in(lab).setup
    yield Trial("greedy", GREEDY)
    yield Trial("sampling", SAMPLED)
    if setup.target.prompter.is_for_chat:
        yield Trial("chat", SAMPLED | {"with_prompt": True})
    yield Trial("guidance", GUIDED)
    yield Trial("lookup speculation", SAMPLED | SPECULATIVE | {"drafter": "lookup"}, "sampling")
    if setup.draft:
        yield Trial("draft speculation", SAMPLED | SPECULATIVE, "sampling")
    yield Trial("guidance with speculation", GUIDED | SPECULATIVE, "guidance")
    yield Trial("rejection", GREEDY | SPECULATIVE | {"verification": "rejection"}, "greedy")
    if setup.target.adapter:
        yield Trial("lora_scale 0", GREEDY | {"lora_scale": 0})


def _alone(lab: Lab, trial: Trial) -> Outcome:
    backend = built_in(lab)
    try:
        task = make_plan(parse(Request, trial.request), backend.setup, backend).task
    except LabError as error:
        if trial.request is GREEDY:  # nothing runs at all
            raise
        return Outcome(trial.name, refusal=str(error))
    record = lab.generate(**trial.request)
    return Outcome(trial.name, [Answer(trial, task, record)], record["stats"]["tokens_per_second"])


def _together(lab: Lab, earlier: list[Answer]) -> Outcome:
    started = time.perf_counter()
    streams = [lab.stream(**answer.trial.request) for answer in earlier]
    records = dict(interleave(streams, together=True))
    tokens = sum(record["stats"]["new_tokens"] for record in records.values())
    answers = [
        Answer(replace(answer.trial, same_as=answer.trial.name), answer.task, records[index])
        for index, answer in enumerate(earlier)
    ]
    return Outcome("batch", answers, tokens / (time.perf_counter() - started))


def run_trials(lab: Lab) -> Iterator[Outcome]:
    engine = built_in(lab).engine
    plain: list[Answer] = []
    for trial in _trials(lab):
        engine.forget()
        yield (outcome := _alone(lab, trial))
        plain += outcome.answers if trial.name not in ("chat", "rejection") else []
    _alone(lab, Trial("reading the prompt", SAMPLED | {"max_new_tokens": 1}))
    yield _alone(lab, Trial("cached prompt", SAMPLED, "sampling"))
    yield _together(lab, plain)
