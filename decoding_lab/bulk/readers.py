"""Reads rows from a file or a data set, one at a time. An unreadable row has a `problem`."""

import importlib.util
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from pydantic_core import to_jsonable_python

from decoding.protocol import LabError, in_brief
from decoding_lab.bulk.rows import Row, is_setting, prompt_field
from decoding_lab.bulk.tables import read_table

ENDINGS = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def _json_row(place: str, value: Any, column: str | None) -> Row:
    if isinstance(value, str):
        return Row(place, {column or "prompt": value})
    if not isinstance(value, dict):
        return Row(place, {"line": value}, 'The row is not an object, like {"prompt": "Why?"}.')
    return Row(place, value)


def _lines(file: TextIO) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(file, 1):
        # Files that were joined together have a byte-order mark at each seam.
        if line := line.removeprefix("\ufeff").strip():
            yield f"line {number}", line


def _read_jsonl(file: TextIO, column: str | None) -> Iterator[Row]:
    for place, line in _lines(file):
        try:
            yield _json_row(place, json.loads(line), column)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            yield Row(place, {"line": line}, f"The row is not valid JSON ({reason}).")


def _read_json(file: TextIO, column: str | None) -> Iterator[Row]:
    try:
        content = json.load(file)
    except (ValueError, RecursionError) as error:
        hint = " If it has an object a line, name it .jsonl." if "Extra data" in str(error) else ""
        raise LabError(f"{file.name} is not valid JSON: {error}.{hint}") from None
    if isinstance(content, dict) and not prompt_field(content, column):
        lists = [value for value in content.values() if isinstance(value, list)]
        content = lists[0] if len(lists) == 1 else content  # as in {"data": [...]}
    for number, value in enumerate(content if isinstance(content, list) else [content], 1):
        yield _json_row(f"item {number}", value, column)


def _typed_rows(rows: Iterable[dict[str, Any]]) -> Iterator[Row]:
    """Columns of any type become JSON's types. An empty cell sets nothing."""
    for number, row in enumerate(rows, 1):
        fields = to_jsonable_python(row, inf_nan_mode="null", bytes_mode="base64", fallback=str)
        kept = {
            name: value
            for name, value in fields.items()
            if value is not None or not is_setting(name)
        }
        yield Row(f"row {number}", kept)


def _read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet  # slow to import

    try:
        with path.open("rb") as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(256)
            yield from _typed_rows(row for batch in batches for row in batch.to_pylist())
    except pyarrow.ArrowException as error:
        raise LabError(f"{path} is not a sound Parquet file: {error}") from None


def _read_file(path: Path, column: str | None) -> Iterator[Row]:
    ending = path.suffix.lower()
    if ending not in ENDINGS:
        raise LabError(
            f"{path} must end in one of {', '.join(ENDINGS)}, which says how to read it."
        )
    if ending == ".parquet":
        yield from _read_parquet(path)
        return
    is_table = ending in (".csv", ".tsv")
    with path.open(encoding="utf-8-sig", newline="" if is_table else None) as file:
        if "\0" in file.readline(200):
            raise UnicodeError
        file.seek(0)
        if is_table:
            yield from read_table(file, "," if ending == ".csv" else "\t", column)
        elif ending == ".txt":
            yield from (Row(place, {"prompt": line}) for place, line in _lines(file))
        else:
            yield from (_read_json if ending == ".json" else _read_jsonl)(file, column)


def _numbered(rows: Iterable[Row]) -> Iterator[Row]:
    return (replace(row, index=index) for index, row in enumerate(rows))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LabError(f"Cannot read {path}: {error.strerror or error}.") from None
    except UnicodeError:
        raise LabError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_file(path: Path, column: str | None = None) -> Iterator[Row]:
    with reading(path):
        yield from _numbered(_read_file(path, column))


def read_dataset(name: str, config: str | None, split: str | None) -> Iterator[Row]:
    if not importlib.util.find_spec("datasets"):
        raise LabError("--dataset needs the datasets extra: pip install '.[datasets]'.")
    import datasets

    try:
        data = datasets.load_dataset(name, config, split=split)
    except Exception as error:
        detail = in_brief(error.__cause__ or error)
        raise LabError(f"Could not load the data set {name}: {detail}") from None
    if isinstance(data, datasets.DatasetDict):
        if len(data) > 1:
            raise LabError(f"{name} has the splits {', '.join(data)}. Choose with --dataset_split.")
        (data,) = data.values()
    return _numbered(_typed_rows(data))
