"""A saved comparison: what the page saves, and what `compare --json` prints."""

import json
from typing import Any, Literal, NotRequired

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from decoding.protocol import LabError
from decoding_lab.records import Record
from decoding_lab.settings.definitions import Settings
from decoding_lab.settings.validation import describe, parse

COMPARISON_FORMAT = 1
LARGEST_FILE_BYTES = 50_000_000
MOST_RECORDS = 64


class Sweep(TypedDict):
    """The answers for a list of values of one setting."""

    setting: str
    records: list[Record]


@with_config(ConfigDict(strict=True, allow_inf_nan=False))
class Comparison(TypedDict):
    """The content of a saved comparison."""

    format: int
    lanes: list[Record]
    kept: NotRequired[list[Literal["Pinned", "Branch"] | None]]  # for each lane
    sweep: NotRequired[Sweep | None]


def _refuse_constant(name: str) -> None:
    raise ValueError(f"it holds {name}")


def _check_record(record: Record) -> None:
    parse(Settings, record["settings"])
    if not all(isinstance(record["model"].get(n), str) for n in ("base_model", "dtype", "device")):
        raise LabError("A lane does not name its model.")
    if len(record.get("tokens", record["token_ids"])) != len(record["token_ids"]):
        raise LabError("A lane's trace does not match its tokens.")
    if record["finish_reason"] is None:
        raise LabError("A lane has no finish_reason.")


def read_comparison(text: str) -> Comparison:
    """All that the file holds, unchanged, once it is known to be sound."""
    if len(text) > LARGEST_FILE_BYTES:
        raise LabError(f"It is over the limit of {LARGEST_FILE_BYTES // 10**6} MB.")
    try:
        stored: Any = json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise LabError(f"It is damaged, or is not JSON: {error}.") from None
    if not isinstance(stored, dict) or not {"format", "lanes"} <= stored.keys():
        raise LabError("It is not a comparison from Decoding Lab.")
    if stored["format"] != COMPARISON_FORMAT:
        raise LabError(
            f"It has format {stored['format']!r:.20}, and this release reads {COMPARISON_FORMAT}. "
            "Update Decoding Lab."
        )
    try:
        TypeAdapter(Comparison).validate_python(stored)
        comparison: Comparison = {"kept": [None] * len(stored["lanes"]), "sweep": None, **stored}  # type: ignore[typeddict-item]
        records = [*comparison["lanes"], *(comparison["sweep"] or {"records": []})["records"]]
        if not 0 < len(records) <= MOST_RECORDS:
            raise LabError(f"It has {len(records)} answers, not from 1 to {MOST_RECORDS}.")
        for record in records:
            _check_record(record)
    except ValidationError as error:
        raise LabError(f"It is damaged: {describe(error)}") from None
    except LabError as error:
        raise LabError(f"It is damaged: {error}") from None
    return comparison
