"""The Batch tab: an uploaded file, answered into a folder that only its visitor can find."""

import json
import shutil
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any

from gradio.utils import get_upload_folder

from decoding.protocol import LabError
from decoding_lab.bulk.answering import answer_rows
from decoding_lab.bulk.predictions import ENDINGS
from decoding_lab.bulk.run import BulkRun
from decoding_lab.bulk.source import Source
from decoding_lab.records import Record
from decoding_lab.server.host import Host
from decoding_lab.server.page.channel import Updates, ticks
from decoding_lab.server.page.controls import BATCH_OPTIONS
from decoding_lab.settings.definitions import Settings
from decoding_lab.settings.request import overlay
from decoding_lab.settings.validation import parse

MOST_ROWS = 100_000
SHOWN_ROWS, SHOWN_CHARACTERS = 200, 600
KEPT_SECONDS = 24 * 3600
RESULTS = "decoding-lab-results"


def _uploaded(path: str) -> Path:
    file, uploads = Path(path).resolve(), Path(get_upload_folder()).resolve()
    if file.parent.parent != uploads or not file.is_file():
        raise LabError("That file was not uploaded, or has expired. Choose it again.")
    return file


def _results_folder(*identity: Any) -> Path:
    """The same visitor, file and settings give the same folder, so a stopped run resumes."""
    results = Path(get_upload_folder(), RESULTS)
    for old in results.glob("*"):
        if time.time() - max(p.stat().st_mtime for p in (old, *old.iterdir())) > KEPT_SECONDS:
            shutil.rmtree(old, ignore_errors=True)
    return (
        results / blake2b(json.dumps(identity, sort_keys=True).encode(), digest_size=16).hexdigest()
    )


def _shown(index: int, place: str, record: Record) -> dict[str, Any]:
    asked = record.get("prompt", record.get("messages", ""))
    error = [f"{place}: {record['error']}"] if "error" in record else []
    return {
        "index": index,
        "id": str(record["id"]),
        "prompt": str(asked)[:SHOWN_CHARACTERS],
        "text": record["text"][:SHOWN_CHARACTERS],
        "finish_reason": record["finish_reason"],
        "notes": [*error, *record["warnings"]],
    }


def run_batch(
    host: Host,
    path: str,
    visitor: str,
    ending: str,
    options: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> Updates:
    file, shared = _uploaded(path), overlay(host.defaults, settings)
    if ending not in ENDINGS or not set(options) <= set(BATCH_OPTIONS):
        raise LabError("The page does not offer that option.")
    shared = parse(Settings, shared).model_dump(exclude_unset=True)
    source = parse(Source, {**options, "data_file": file})
    runs: list[BulkRun] = []
    fresh: deque[dict[str, Any]] = deque()

    def work(stop: threading.Event) -> None:
        with host.borrow() as backend:
            flags = backend.flags
            folder = _results_folder(visitor, path, options, settings, flags.model_dump())
            run = BulkRun(source, shared, flags, folder / f"predictions{ending}", overwrite=True)
            if run.tally.total > MOST_ROWS:
                raise LabError(f"The page takes {MOST_ROWS:,} rows. Use the command line for more.")
            runs.append(run)
            shown = 0
            with closing(run.run(partial(answer_rows, backend))) as steps:
                for step in steps:
                    for row, record in step.finished:
                        shown += 1
                        if shown <= SHOWN_ROWS or "error" in record:
                            fresh.append(_shown(row.index, row.place, record))
                    if stop.is_set():
                        return

    try:
        with closing(ticks(work)) as moments:
            for _ in moments:
                yield (
                    _progress(runs[0], [fresh.popleft() for _ in range(len(fresh))])
                    if runs
                    else None
                )
    except LabError as error:
        raise LabError(str(error).replace(str(file), file.name)) from None
    yield _progress(runs[0], []) | {"text": runs[0].tally.summary(None)}


def _progress(run: BulkRun, rows: list[dict[str, Any]]) -> dict[str, Any]:
    tally = run.tally
    return {
        "done": tally.done,
        "total": tally.total,
        "text": tally.progress_line(),
        "rows": rows,
        "notes": run.survey.notes,
        "file": str(run.output) if tally.written else None,
    }
