"""Ways to repeat a record's run outside the page."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from decoding_lab.model_settings import LOCAL_FLAGS, ModelSettings
from decoding_lab.records import Record
from decoding_lab.settings import STRING_LISTS, Settings
from decoding_lab.validation import parse


def _request(record: Record) -> dict[str, Any]:
    """The settings that differ from the defaults, and have an effect."""
    settings = parse(Settings, record["settings"])
    idle = {"top_logprobs"}
    if not settings.speculative_sampling:
        idle |= {"drafter", "draft_schedule"}
    elif settings.draft_k > 0:
        idle.add("draft_schedule")
    return settings.model_dump(mode="json", exclude_defaults=True, exclude=idle)


def _model(record: Record) -> dict[str, Any]:
    flags = {
        **record["model"],
        "draft_base_model": record["model"].get("draft_base_model") or "none",
    }
    return {
        name: flags[name]
        for name, field in ModelSettings.model_fields.items()
        if name not in LOCAL_FLAGS and flags.get(name, field.default) != field.default
    }


def _flags(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, bool):
            yield f"--{'' if value else 'no-'}{name}"
            continue
        for item in value if name in STRING_LISTS else [value]:
            text = item if isinstance(item, str) else json.dumps(item, separators=(",", ":"))
            yield f"--{name}={shlex.quote(text)}"


def snippets(record: Record) -> dict[str, str]:
    flags = {**_model(record), **_request(record)}
    if "messages" in record:
        words = list(_flags({**flags, "messages": record["messages"]}))
    else:
        words = [*_flags(flags), "--", shlex.quote(record["prompt"])]
    return {"command line": " ".join(["decoding-lab generate", *words])}
