"""Writes the predictions file."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from decoding.protocol import LabError
from decoding_lab.records import RECORD_FORMAT, Record
from decoding_lab.settings import Settings
from decoding_lab.validation import parse

CONFIG_NAME = "generation_config.json"


def _dump(value: Any, indent: int | None = None) -> bytes:
    # A lone surrogate, which UTF-8 cannot hold, goes back to the JSON escape that it came from.
    return json.dumps(value, ensure_ascii=False, indent=indent).encode("utf-8", "backslashreplace")


class Predictions:
    """`.jsonl` has a record a line. `.json` lists inputs and outputs, with settings beside it."""

    def __init__(self, path: Path, data_file: Path, overwrite: bool) -> None:
        self.path = path
        self._has_records = path.suffix.lower() == ".jsonl"
        if not self._has_records and path.suffix.lower() != ".json":
            raise LabError(f"The predictions file {path} must end in .jsonl or .json.")
        if path.name == CONFIG_NAME:
            raise LabError(f"{CONFIG_NAME} is where the settings go. Choose another name.")
        for file in [path] if self._has_records else [path, path.with_name(CONFIG_NAME)]:
            if file.exists() and data_file.exists() and file.samefile(data_file):
                raise LabError(f"{file} is the data file. Choose another predictions file.")
            if file.exists() and not overwrite:
                raise LabError(f"{file} exists. Write somewhere else, or pass --overwrite.")

    @contextmanager
    def open(
        self, model: dict[str, Any], shared: Mapping[str, Any]
    ) -> Iterator[Callable[[Record], None]]:
        """Gives a function that writes a record at once."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("wb") as file:

                def write_record(record: Record) -> None:
                    file.write(_dump(record) + b"\n")
                    file.flush()

                def write_pair(record: Record) -> None:
                    pair = {
                        "Input": record.get("prompt", record.get("messages")),
                        "Output": record["text"],
                    }
                    if "error" in record:
                        pair["Error"] = record["error"]
                    if file.tell():  # the list is closed after every row, so it is always valid
                        file.seek(-len(b"\n]\n"), 1)
                    file.write((b",\n" if file.tell() else b"[\n") + _dump(pair) + b"\n]\n")
                    file.flush()

                if not self._has_records:
                    settings = parse(Settings, shared).model_dump(mode="json")
                    config = {"format": RECORD_FORMAT, **settings, "model": model}
                    self.path.with_name(CONFIG_NAME).write_bytes(_dump(config, indent=2) + b"\n")
                yield write_record if self._has_records else write_pair
        except OSError as error:
            raise LabError(f"Cannot write {self.path}: {error.strerror}.") from None
