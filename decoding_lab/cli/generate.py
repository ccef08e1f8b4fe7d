"""`decoding-lab generate`."""

from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from decoding.protocol import LabError
from decoding_lab.backends import Backend, last, open_stream
from decoding_lab.cli.flags import Count, ModelFlags, RequestFlags, SourceFlags, Switch, given, load
from decoding_lab.cli.terminal import print_json, print_stream, read_lines, report_problems, say
from decoding_lab.results.figures import speed_line
from decoding_lab.settings.model_flags import ModelSettings


def generate(
    prompt: str | None = None,
    *,
    json: Switch = False,
    interactive: Switch = False,
    predictions_file: Path | None = None,
    overwrite: Switch = False,
    messages: Annotated[str | None, Parameter(metavar="JSON")] = None,
    ray_address: str | None = None,
    ray_workers: Count | None = None,
    source: SourceFlags = None,
    settings: RequestFlags = None,
    model: ModelFlags = None,
) -> int:
    """Answer one prompt, questions as you type them, or a file.

    Args:
        prompt: What to answer.
        json: Print the result record instead of the text.
        interactive: Answer single-turn questions until an empty line.
        predictions_file: Where a file's answers go: .jsonl, .json, .txt or .csv. By default,
            predictions.json.
        overwrite: Replace the results of another run.
        messages: A conversation in OpenAI's shape, in place of a prompt.
        ray_address: Spread a file over this Ray cluster: its address, auto, or local.
        ray_workers: How many workers. By default one for each GPU, or else for each node.
    """
    shared = given(settings)
    is_bulk = bool(source and source.name)
    if sum([prompt is not None, messages is not None, interactive, is_bulk]) != 1:
        raise LabError(
            "Give exactly one of a prompt, --messages, --interactive, --data_file and --dataset."
        )
    if source and is_bulk:
        if json:
            raise LabError("--json is for single answers. For records, write to a .jsonl file.")
        from decoding_lab.cli.bulk import answer_source  # `--help` need not wait for it

        output, flags = (
            predictions_file or Path("predictions.json"),
            model or ModelSettings.model_construct(),
        )
        return answer_source(source, shared, flags, output, overwrite, ray_address, ray_workers)
    if source or predictions_file or overwrite or ray_address or ray_workers:
        raise LabError("The flags for files, such as --predictions_file, need --data_file.")
    if not interactive:
        request = {**shared, "prompt": prompt, "messages": messages}
        return _answer(load(model, [request]), request, json)
    backend = load(model, [{**shared, "prompt": "?"}])
    status = 0
    for question in takewhile(bool, read_lines()):
        try:
            status |= _answer(backend, {**shared, "prompt": question}, json)
        except LabError as error:
            say(f"Error: {error}")
            status = 1
    return status


def _answer(backend: Backend, request: dict[str, Any], as_json: bool) -> int:
    if as_json:
        print_json(record := last(open_stream(backend, request)))
    else:
        record = print_stream(open_stream(backend, request))
        say(f"{speed_line(record)}, seed {record['settings']['seed']}")
    report_problems(record)
    return int("error" in record)
