"""Answers rows, many at a time."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from hashlib import blake2b
from typing import Any

from decoding.protocol import LabError
from decoding_lab.bulk.rows import Row
from decoding_lab.lab import Lab, Stream, last
from decoding_lab.model_settings import ModelSettings
from decoding_lab.records import Record, blank_record
from decoding_lab.settings import Request
from decoding_lab.validation import near_name

ID_FIELDS = ("id", "question_id")
MISSPELLING_LIKENESS = 0.8


def row_seed(seed: int, index: int) -> int:
    """Small enough to survive any JSON reader."""
    return int.from_bytes(blake2b(f"{seed} {index}".encode(), digest_size=6).digest(), "little")


def _request(row: Row, shared: Mapping[str, Any]) -> dict[str, Any]:
    own = {
        name: value
        for name, value in row.fields.items()
        if name in Request.model_fields
        and (value is not None or Request.model_fields[name].default is None)
    }
    request = dict(shared)
    messages = own.get("messages")
    opening = messages[0] if isinstance(messages, list) and messages else None
    if isinstance(opening, dict) and opening.get("role") in ("system", "developer"):
        request.pop("system_prompt", None)  # the row overrides the flag
    request.update(own)
    if own.get("seed") is None and shared.get("seed") is not None:
        request["seed"] = row_seed(shared["seed"], row.index)
    return request


def _open(lab: Lab, row: Row, shared: Mapping[str, Any]) -> Stream:
    request = _request(row, shared)
    try:
        if row.problem:
            raise LabError(row.problem)
        if "prompt" not in request and "messages" not in request:
            raise LabError(f"The row has no prompt or messages field, only {list(row.fields)}.")
        yield from lab.stream(**request)
    except LabError as error:
        asked = {name: request.pop(name) for name in ("prompt", "messages") if name in request}
        record = blank_record(lab.model, request)
        record["finish_reason"], record["error"] = "error", str(error)
        yield record | asked  # type: ignore[misc, operator]


def _label(record: Record, row: Row) -> Record:
    id_field = next((name for name in ID_FIELDS if row.fields.get(name) is not None), None)
    record["id"] = row.fields[id_field] if id_field else row.index
    others = (name for name in row.fields if name not in Request.model_fields and name != id_field)
    record["input"] = {name: row.fields[name] for name in others}
    for name in record["input"]:
        if name in ModelSettings.model_fields:
            record["warnings"].append(f"{name} is a model flag, which a row cannot change.")
        elif guess := near_name(name, Request.model_fields, MISSPELLING_LIKENESS):
            record["warnings"].append(f"{name!r} is not a setting. Did you mean {guess}?")
    return record


def answer_rows(
    lab: Lab, rows: Iterable[Row], shared: Mapping[str, Any]
) -> Iterator[tuple[Row, Record]]:
    """Records in input order. While one row is awaited, the next ones share its passes."""
    window: deque[tuple[Row, Record, Stream]] = deque()

    def finish_first() -> tuple[Row, Record]:
        row, opening, stream = window.popleft()
        return row, _label(opening if opening["finish_reason"] else last(stream), row)

    try:
        for row in rows:
            stream = _open(lab, row, shared)
            window.append((row, next(stream), stream))
            if len(window) >= 2 * lab.model["max_batch_size"]:
                yield finish_first()
        while window:
            yield finish_first()
    finally:
        for _, _, stream in window:
            stream.close()
