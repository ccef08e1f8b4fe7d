"""`decoding-lab generate` on a file or a data set."""

import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from decoding.protocol import LabError
from decoding_lab.bulk.answering import Step, answer_rows
from decoding_lab.bulk.cluster import Cluster
from decoding_lab.bulk.run import RESUMING, Answerer, BulkRun
from decoding_lab.bulk.source import Source
from decoding_lab.cli.flags import load, report_notes
from decoding_lab.cli.terminal import say
from decoding_lab.settings.model_flags import ModelSettings

LOG_SECONDS = 10  # between lines of progress, where stderr is no terminal
MOST_WARNINGS = 20


def _watch(steps: Iterable[Step], run: BulkRun) -> None:
    console, name = Console(stderr=True), run.questions.source.name
    columns = (BarColumn(12), TextColumn("{task.description}", markup=False))
    warned: set[str] = set()
    with Progress(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=2,
    ) as bar:
        task, logged = bar.add_task("", total=run.tally.total), time.monotonic()
        for step in steps:
            for row, record in step.finished:
                if "error" in record:
                    say(f"Error: {name}, {row.place}: {record['error']}")
                for warning in record["warnings"]:
                    if warning not in warned and len(warned) < MOST_WARNINGS:
                        warned.add(warning)
                        say(f"Warning: {name}, {row.place}: {warning}")
            bar.update(task, completed=run.tally.done, description=run.tally.progress_line())
            if not console.is_terminal and time.monotonic() - logged > LOG_SECONDS:
                say(run.tally.progress_line())
                logged = time.monotonic()


def answer_source(
    source: Source,
    shared: Mapping[str, Any],
    flags: ModelSettings,
    output: Path,
    overwrite: bool,
    ray_address: str | None,
    ray_workers: int | None,
) -> int:
    if ray_workers and not ray_address:
        raise LabError("--ray_workers needs --ray_address.")
    run, backend = BulkRun(source, shared, flags, output, overwrite), None
    report_notes(source, run.survey)
    with ExitStack() as stack:
        if ray_address:
            answer: Answerer = stack.enter_context(
                closing(Cluster(ray_address, ray_workers, flags))
            ).answer
        else:
            # The flags by themselves must suit the model, or every row would fail alike.
            asked = run.questions.request(run.survey.first)
            chat = {"messages": [{"role": "user", "content": "?"}]}
            backend = load(
                flags, [{**shared, **(chat if "messages" in asked else {"prompt": "?"})}]
            )
            answer = partial(answer_rows, backend)
        try:
            _watch(stack.enter_context(closing(run.run(answer))), run)
        except KeyboardInterrupt:
            say(f"Stopped after {run.tally.done:,} of {run.tally.total:,} rows. {RESUMING}")
            raise
    prompt_seconds = backend.describe().prompt_seconds if backend else None
    seed = run.questions.shared["seed"]
    say(f"Wrote {output}, with seed {seed}: {run.tally.summary(prompt_seconds)}")
    return int(run.tally.failed > 0)
