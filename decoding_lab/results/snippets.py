"""Ways to repeat a record's run outside the page."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urljoin

from decoding_lab.records import Record
from decoding_lab.results.figures import api_name
from decoding_lab.settings.conditions import unmet
from decoding_lab.settings.definitions import BASE, STRING_LISTS, Settings
from decoding_lab.settings.model_flags import LOCAL_FLAGS, ModelSettings
from decoding_lab.settings.validation import parse


def _request(record: Record) -> dict[str, Any]:
    """The settings that differ from the defaults, and have an effect."""
    settings = parse(Settings, record["settings"])
    unused = {name for name, _ in unmet(settings, {})}
    unused |= {"top_logprobs", "preset"}  # the record has the values that its preset gave
    return settings.model_dump(mode="json", exclude_defaults=True, exclude=unused)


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
        for item in value if name in (*STRING_LISTS, "extra_model") else [value]:
            text = item if isinstance(item, str) else json.dumps(item, separators=(",", ":"))
            yield f"--{name}={shlex.quote(text)}"


def _command(record: Record) -> str:
    flags = {**_model(record), **_request(record)}
    if "messages" in record:
        words = list(_flags({**flags, "messages": record["messages"]}))
    else:
        words = [*_flags(flags), "--", shlex.quote(record["prompt"])]
    return " ".join(["decoding-lab generate", *words])


def snippets(record: Record, address: str) -> dict[str, str]:
    """`address` is the server's, as the visitor reaches it."""
    settings, base = _request(record), urljoin(address, "v1")
    is_chat = settings.pop("with_prompt", True)
    turns = record.get("messages") or [{"role": "user", "content": record["prompt"]}]
    name, question = ("messages", turns) if is_chat else ("prompt", record["prompt"])
    route = "chat/completions" if is_chat else "completions"
    model = api_name(settings.get("use_model", BASE), record["model"])
    body = json.dumps({name: question, **settings}, ensure_ascii=False)
    curl = (
        f"curl {shlex.quote(f'{base}/{route}')} -H 'Content-Type: application/json' "
        f'-H "Authorization: Bearer $OPENAI_API_KEY" -d {shlex.quote(body)}'
    )
    python = f"""import os
from openai import OpenAI

client = OpenAI(base_url={base!r}, api_key=os.environ.get("OPENAI_API_KEY", "none"))
reply = client.{route.replace("/", ".")}.create(
    model={model!r},
    {name}={question!r},
    extra_body={settings!r},
)
print(reply.choices[0].{"message.content" if is_chat else "text"})
"""
    return {"command line": _command(record), "curl": curl, "Python": python}
