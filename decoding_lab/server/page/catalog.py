"""What the browser is told when the page opens, and after a model loads."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from decoding.protocol import LabError
from decoding_lab.bulk import predictions, readers
from decoding_lab.lab import Lab, backend_of, built_in
from decoding_lab.results.comparison import COMPARISON_FORMAT, LARGEST_FILE_BYTES
from decoding_lab.results.figures import model_line
from decoding_lab.server.access import UPLOAD_BYTES
from decoding_lab.server.host import Host
from decoding_lab.server.page.answers import MOST_LANES, lane_defaults
from decoding_lab.server.page.controls import (
    PAGE_FLAGS,
    batch_controls,
    flag_controls,
    setting_controls,
)
from decoding_lab.server.page.loading import facts
from decoding_lab.settings.definitions import Settings
from decoding_lab.settings.model_flags import LOCATIONS, ModelSettings
from decoding_lab.settings.presets import preset_values
from decoding_lab.settings.request import Request

EXAMPLES = Path(__file__).with_name("examples.json")


def _shown_flags(flags: ModelSettings) -> dict[str, Any]:
    shown = flags.model_dump(include=set(PAGE_FLAGS))
    optional = (*LOCATIONS, "chat_template")
    return {name: value or ("none" if name in optional else value) for name, value in shown.items()}


def _presets(lab: Lab, fixed: Collection[str]) -> dict[str, dict[str, Any]]:
    """What each preset gives to the settings that the operator has not `fixed`."""
    is_built_in = backend_of(lab).setup.flags.is_built_in
    stated = built_in(lab).setup.target.generation_config if is_built_in else {}
    presets = {"neutral": preset_values("neutral", {}) | {"max_new_tokens": "to the end"}}
    with suppress(LabError):  # a request that asks for this preset is told why not
        presets["model"] = preset_values("model", stated)
    return {
        preset: {name: value for name, value in values.items() if name not in fixed}
        for preset, values in presets.items()
    }


def _loading_note(listed: Sequence[str] | None) -> str:
    if listed is None:
        return "Name a Hugging Face id or a folder. If the load fails, the current model stays."
    if listed:
        return "These are the models that the operator offers. A change holds for all visitors."
    return "This server keeps the model that its operator chose."


def describe(host: Host, listed: Sequence[str] | None) -> dict[str, Any]:
    """`listed` is what this visitor may load: None for anything."""
    with host.borrow() as lab:
        setup = backend_of(lab).setup
        resolved = setup.defaults(Request.model_construct(**host.defaults))
        defaults = Settings.model_construct().model_dump() | resolved | dict(host.defaults)
        examples = json.loads(EXAMPLES.read_text(encoding="utf-8"))
        kind = "chat" if defaults["with_prompt"] else "completion"
        offered = examples[kind if setup.flags.is_built_in else "sampling"]
        usual, current = _shown_flags(ModelSettings.model_construct()), _shown_flags(setup.flags)
        return {
            "model": lab.model,
            "model_line": model_line(lab.model),
            "facts": facts(lab),
            "controls": setting_controls(),
            "defaults": defaults | lane_defaults(host),
            "plain_defaults": defaults,
            "chat_defaults": defaults | {"with_prompt": True},
            "presets": _presets(lab, host.defaults),
            "examples": offered,
            "batch_controls": batch_controls(),
            "batch_endings": predictions.ENDINGS,
            "readable_endings": readers.ENDINGS,
            "flag_controls": [] if listed == [] else flag_controls(listed),
            "flag_defaults": usual,
            "flags": {name: value for name, value in current.items() if value != usual[name]},
            "loading_note": _loading_note(listed),
            "limits": {
                "lanes": MOST_LANES,
                "file_bytes": LARGEST_FILE_BYTES,
                "upload_bytes": UPLOAD_BYTES,
            },
            "comparison_format": COMPARISON_FORMAT,
        }
