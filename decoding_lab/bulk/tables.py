"""CSV and TSV, as spreadsheets and people save them."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from typing import Any, TextIO

from decoding.protocol import LabError
from decoding_lab.bulk.rows import PROMPT_FIELDS, Row, is_setting, plain_name
from decoding_lab.settings import LONGEST_TEXT, STRING_LISTS, Settings

DELIMITERS = ",;\t|"
HEADER_SEARCH = 20  # rows
JSON_CELLS = ("messages", "turns", "ctxs", *STRING_LISTS)
FRACTIONS = {name for name, field in Settings.model_fields.items() if field.annotation is float}
DECIMAL_COMMA = re.compile(r"\s*-?\d+,\d+\s*")  # no such setting reaches a thousand


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(file: TextIO, delimiters: str, column: str | None) -> tuple[str, int]:
    """The delimiter, and how many rows lie above the header, such as a title.

    The header is a row that names a prompt column, and is wider than any above it or follows
    an empty one.
    """
    wanted = {plain_name(column)} if column else set(PROMPT_FIELDS)
    candidates = []
    for preference, delimiter in enumerate(delimiters):
        file.seek(0)
        widest, follows_gap = 0, False
        with suppress(csv.Error):
            for above, cells in enumerate(
                islice(csv.reader(file, delimiter=delimiter), HEADER_SEARCH)
            ):
                names_prompt = any(plain_name(cell) in wanted for cell in cells)
                if _filled(cells) > widest or (names_prompt and (widest == 1 or follows_gap)):
                    candidates.append((names_prompt, _filled(cells), -preference, -above))
                    if names_prompt and _filled(cells) > 1:
                        break
                widest, follows_gap = max(widest, _filled(cells)), not _filled(cells)
    _, _, preference, above = max(candidates, default=(0, 0, 0, 0))
    return delimiters[-preference], -above


def _value(name: str, cell: str) -> Any:
    if plain_name(name) in FRACTIONS and DECIMAL_COMMA.fullmatch(cell):
        return cell.replace(",", ".")
    if plain_name(name) in JSON_CELLS and cell.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            if isinstance(listed := json.loads(cell), list) and all(
                isinstance(item, str | dict) for item in listed
            ):
                return listed
    return cell


def _row(place: str, names: list[str], cells: list[str], delimiter: str) -> Row:
    if len(names) == 1:  # with one column, a delimiter can only be part of the text
        while not cells[-1]:
            cells.pop()
        cells = [delimiter.join(cells)]
    if _filled(cells[len(names) :]):
        problem = (
            f"The row has {len(cells)} cells, and the header {len(names)}. "
            f"Put quotes around a cell that holds {delimiter!r}."
        )
        return Row(place, {"line": delimiter.join(cells)}, problem)
    fields = {}
    for number, (name, cell) in enumerate(zip_longest(names, cells[: len(names)], fillvalue=""), 1):
        if cell.strip() or (name and not is_setting(name)):
            fields[name or f"column {number}"] = _value(name, cell.replace("\r\n", "\n"))
    return Row(place, fields)


def read_table(file: TextIO, usual_delimiter: str, column: str | None) -> Iterator[Row]:
    csv.field_size_limit(4 * LONGEST_TEXT)
    delimiter, above = _find_header(file, usual_delimiter + DELIMITERS, column)
    file.seek(0)
    reader = csv.reader(file, delimiter=delimiter)
    header = next(islice(reader, above, None), [])
    names = [name.strip() for name in header]
    is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    if repeated := [
        name for name, count in Counter(map(plain_name, names)).items() if name and count > 1
    ]:
        raise LabError(f"{file.name} has two columns named {repeated[0]}. Rename one.")
    skipped = reader.line_num
    reader = csv.reader(file, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    while True:
        first = skipped + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = f'A quote is out of place ({error}). Inside quotes, write one as "".'
            if skipped + reader.line_num > first:  # it may have swallowed other rows
                raise LabError(f"{file.name}, line {first}: {problem}") from None
            yield Row(f"line {first}", {}, problem)
            continue
        if cells is None:
            return
        if _filled(cells) and [cell.strip() for cell in cells] != names:
            yield _row(f"line {first}", names, cells, delimiter)
