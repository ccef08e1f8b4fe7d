"""Last-word accuracy on LAMBADA (Paperno et al. 2016), under guidance (Sanchez et al. 2023)."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from decoding.engine.job import Job
from decoding.engine.task import Guidance, Task
from decoding.protocol import LabError
from decoding.sampling.answer import Answer
from decoding.sampling.sampler import Sampling
from decoding_lab.bulk.rows import Row
from decoding_lab.lab import Lab, built_in


def passages(rows: Iterable[Row], name: str, column: str | None) -> list[tuple[str, str]]:
    """Each row's place and text."""
    found = []
    for row in rows:
        (text,) = row.texts(name, column, first=True)
        if " " not in text.strip():
            raise LabError(f"{name}, {row.place}: no text of two words or more.")
        found.append((f"{name}, {row.place}", text.rstrip()))
    return found


def split_last_word(tokenizer: Any, text: str) -> tuple[list[int], list[int]]:
    """At the last space, with no start token."""
    before, _, word = text.rpartition(" ")
    context, whole, alone = (
        tokenizer.encode(part, add_special_tokens=False, verbose=False)
        for part in (before, text, f" {word}")
    )
    # Some tokenizers would give a word by itself a second leading space.
    return context, whole[len(context) :] if whole[: len(context)] == context else alone


def _verdict(job: Job, answer: Answer) -> bool:
    if job.error:
        raise job.error
    return all(t.explanation and t.explanation.chosen.final_probability for t in answer.trace)


def score(
    lab: Lab, texts: Sequence[tuple[str, str]], scales: Sequence[float]
) -> Iterator[list[bool]]:
    """For each text and scale, whether every token of the last word is the likeliest.

    The scales of one text run side by side, so its context is read once.
    """
    backend = built_in(lab)
    setup, decoder = backend.setup, backend.decoder
    running: deque[list[tuple[Job, Answer]]] = deque()

    def finish_first() -> list[bool]:
        while not all(job.done for job, _ in running[0]):
            decoder.engine.advance()
        return [_verdict(*started) for started in running.popleft()]

    for place, text in texts:
        context, word = split_last_word(setup.target.tokenizer, text)
        if len(context) + len(word) > setup.target.context_limit:
            raise LabError(f"{place}: the text is longer than the model's context.")
        tasks = (
            Task(
                context,
                len(word),
                Sampling(temperature=0),
                Guidance(context[-1:], scale) if scale != 1 else None,
                prefix=word,
                variant=setup.variant(setup.target, len(context), len(context) + len(word)),
                alternatives=1,
            )
            for scale in scales
        )
        running.append([decoder.start(task, lambda token: False) for task in tasks])
        if len(running) * len(scales) >= lab.model["max_batch_size"]:
            yield finish_first()
    while running:
        yield finish_first()
