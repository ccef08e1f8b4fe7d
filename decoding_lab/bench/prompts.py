"""The prompts of a benchmark."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from decoding_lab.bulk.rows import Row

OWN_PROMPTS = Path(__file__).with_name("prompts.jsonl")


@dataclass(frozen=True)
class Prompt:
    """A prompt to time, with its row and category."""

    index: int
    category: str
    text: str


def read_prompts(rows: Iterable[Row], path: Path, per_category: int) -> list[Prompt]:
    """The first rows of each category. A row has a `prompt`, or `turns` as in MT-Bench."""
    prompts = []
    seen: Counter[str] = Counter()
    for row in rows:
        (text,) = row.texts(path, first=True)
        category = str(row.fields.get("category", "all"))
        seen[category] += 1
        if seen[category] <= per_category:
            prompts.append(Prompt(row.index, category, text))
    return prompts
