"""`decoding-lab generate`."""

import sys
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from decoding.protocol import LabError
from decoding_lab.bulk.predictions import Predictions
from decoding_lab.bulk.rows import read_rows
from decoding_lab.bulk.run import answer_rows
from decoding_lab.cli.flags import ModelFlags, RequestFlags, given, load
from decoding_lab.cli.terminal import print_json, print_stream, read_lines, report_problems, say
from decoding_lab.figures import speed_line
from decoding_lab.lab import Lab, last
from decoding_lab.model_settings import ModelSettings

Switch = Annotated[bool, Parameter(negative=())]


def generate(
    prompt: str | None = None,
    *,
    json: Switch = False,
    interactive: Switch = False,
    data_file: Path | None = None,
    predictions_file: Path | None = None,
    overwrite: Switch = False,
    messages: Annotated[str | None, Parameter(metavar="JSON")] = None,
    settings: RequestFlags = None,
    model: ModelFlags = None,
) -> int:
    """Answer one prompt, questions as you type them, or a file.

    Args:
        prompt: What to answer.
        json: Print the result record instead of the text.
        interactive: Answer single-turn questions until an empty line.
        data_file: A JSONL file. Each row has a prompt or messages, and may override settings.
        predictions_file: Where the answers go: .jsonl for records, or .json (the default is
            predictions.json).
        overwrite: Replace an existing predictions file.
        messages: A conversation in OpenAI's shape, in place of a prompt.
    """
    shared = given(settings)
    sources = [prompt is not None, messages is not None, interactive, data_file is not None]
    if sum(sources) != 1:
        raise LabError("Give exactly one of a prompt, --messages, --interactive and --data_file.")
    if data_file:
        if json:
            raise LabError(
                "--json is for single answers. For records, use a .jsonl predictions file."
            )
        output = Predictions(predictions_file or Path("predictions.json"), data_file, overwrite)
        return _answer_file(data_file, output, shared, model)
    if predictions_file or overwrite:
        raise LabError("--predictions_file and --overwrite need --data_file.")
    if not interactive:
        request = {**shared, "prompt": prompt, "messages": messages}
        return _answer(load(model, [request]), request, json)
    lab = load(model, [{**shared, "prompt": "?"}])
    status = 0
    for question in takewhile(bool, read_lines()):
        try:
            status |= _answer(lab, {**shared, "prompt": question}, json)
        except LabError as error:
            say(f"Error: {error}")
            status = 1
    return status


def _answer(lab: Lab, request: dict[str, Any], as_json: bool) -> int:
    if as_json:
        print_json(record := last(lab.stream(**request)))
    else:
        record = print_stream(lab.stream(**request))
        say(f"{speed_line(record)}, seed {record['settings']['seed']}")
    report_problems(record)
    return int("error" in record)


def _answer_file(
    data_file: Path, output: Predictions, shared: dict[str, Any], model: ModelSettings | None
) -> int:
    rows = read_rows(data_file)
    lab = load(model)
    failed = 0
    with output.open(lab.model, shared) as write:
        for row, record in answer_rows(lab, rows, shared):
            write(record)
            report_problems(record, f"{data_file}, line {row.line}: ")
            failed += "error" in record
            if sys.stderr.isatty():
                print(f"{row.index + 1} of {len(rows)} rows\r", end="", file=sys.stderr)
    say(f"Wrote {len(rows)} rows to {output.path}" + (f"; {failed} failed." if failed else "."))
    return int(failed > 0)
