"""The Models tab: what is loaded, and who may load what."""

import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import psutil

from decoding.protocol import LabError
from decoding_lab.backends.built_in.setup import Setup
from decoding_lab.lab import Lab, backend_of, built_in
from decoding_lab.results.figures import gigabytes, model_line
from decoding_lab.server.host import Host
from decoding_lab.server.page.channel import Updates, ticks
from decoding_lab.server.page.controls import PAGE_FLAGS
from decoding_lab.settings.model_flags import LOCATIONS, ModelSettings
from decoding_lab.settings.validation import parse
from models.loading import hub
from models.text.prompts import BUILT_IN_TEMPLATES


def locations(flags: ModelSettings) -> list[str]:
    named = (
        flags.draft if name == "draft_base_model" else getattr(flags, name) for name in LOCATIONS
    )
    return [location for location in dict.fromkeys(named) if location]


def chosen_flags(
    operator: ModelSettings, asked: Mapping[str, Any], listed: Sequence[str] | None
) -> ModelSettings:
    """The operator's flags with a visitor's choices. With `listed`, no other model may be named."""
    if refused := [name for name in asked if name not in PAGE_FLAGS]:
        raise LabError(f"{refused[0]} cannot be set from the page.")
    fixed = operator.model_dump(exclude=set(PAGE_FLAGS))
    flags = parse(ModelSettings, {**fixed, **asked})
    if listed is not None and (unlisted := [n for n in locations(flags) if n not in listed]):
        raise LabError(f"{unlisted[0]} is not among the models that this server offers.")
    offered = {"gguf_file": (), "chat_template": BUILT_IN_TEMPLATES} if listed is not None else {}
    for name, choices in offered.items():
        if getattr(flags, name) not in (None, getattr(operator, name), *choices):
            raise LabError(f"That {name} is not among those that this server offers.")
    if not set(locations(flags)) <= set(locations(operator)):
        return flags.model_copy(update={"trust_remote_code": False})
    return flags


def _draft_fit(setup: Setup) -> str:
    if not setup.draft:
        return "There is no draft, so speculation is by lookup."
    target, draft = (recipe.footprint.read for recipe in setup.recipes.values())
    share = draft / target
    verdict = "" if share < 0.25 else " That is probably too large to save time."
    return f"The draft fits: it has the base's tokenizer, and {share:.0%} of its bytes.{verdict}"


def facts(lab: Lab) -> list[tuple[str, str]]:
    if not backend_of(lab).setup.flags.is_built_in:
        return [("Model", model_line(lab.model))]
    backend = built_in(lab)
    setup = backend.setup
    context = f"{setup.context_limit(setup.target):,} tokens"
    if setup.window:
        context = f"Endless: {setup.window.sinks} sinks and the last {setup.window.recent:,} tokens"
    used, free = psutil.Process().memory_info().rss, setup.hardware.free_bytes()
    return [
        ("Model", model_line(lab.model)),
        ("Draft", _draft_fit(setup)),
        ("Device", f"{lab.model['device']}, with {gigabytes(free)} free"),
        (
            "Memory",
            f"{gigabytes(setup.weight_bytes)} of weights; the process holds {gigabytes(used)}",
        ),
        ("Context", context),
        ("Cache budget", f"{backend.engine.cache_size:,} tokens"),
        *(("Warning", warning) for warning in backend.warnings),
    ]


def run_load(host: Host, flags: ModelSettings, load: bool) -> Updates:
    """Without `load`, only checks that the models exist, agree and fit."""
    stages = ["Reading the configurations"]
    repositories = {hub.split_gguf(location)[0] for location in locations(flags)}
    started, had = time.monotonic(), sum(map(hub.downloaded_bytes, repositories))

    def work(stop: threading.Event) -> None:
        setup = host.check(flags)
        if load:
            stages.append(f"Loaded {model_line(host.replace(setup, stages.append))}.")
        else:
            stages.append(f"The weights need {gigabytes(setup.peak_bytes)}. {_draft_fit(setup)}")

    with closing(ticks(work)) as moments:
        for _ in moments:
            fetched = sum(map(hub.downloaded_bytes, repositories)) - had
            download = f", {gigabytes(fetched)} downloaded" if fetched > 10**7 else ""
            yield {"text": f"{stages[-1]}… {time.monotonic() - started:.0f} s{download}"}
    yield {"text": stages[-1], "isDone": True}
