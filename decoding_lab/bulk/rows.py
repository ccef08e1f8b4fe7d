"""Reads a data file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decoding.protocol import LabError


@dataclass(frozen=True)
class Row:
    index: int  # among the prompts
    line: int
    fields: dict[str, Any]
    problem: str | None = None


def _parse(index: int, line: int, text: str) -> Row:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        return Row(index, line, {"line": text}, f"The row is not valid JSON ({reason}).")
    if not isinstance(fields, dict):
        return Row(
            index, line, {"line": text}, 'The row is not an object, like {"prompt": "Why?"}.'
        )
    return Row(index, line, fields)


def read_rows(path: Path) -> list[Row]:
    """The rows of a JSONL file. One that cannot be read has a `problem`, and the rest go on."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise LabError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise LabError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    filled = [(number, text) for number, text in enumerate(lines, 1) if text.strip()]
    rows = [_parse(index, number, text) for index, (number, text) in enumerate(filled)]
    if all(row.problem for row in rows):
        raise LabError(
            f'{path} has no rows. It should be JSONL: one object a line, like {{"prompt": "Why?"}}.'
        )
    return rows
