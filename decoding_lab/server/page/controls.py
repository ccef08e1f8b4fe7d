"""The page's controls, from the definitions of the settings."""

from collections.abc import Sequence
from typing import Any

from decoding_lab.bulk.source import Source
from decoding_lab.settings.definitions import STRING_LISTS, TUNED_BY, Settings, group_of
from decoding_lab.settings.model_flags import FLAG_NEEDS, LOCATIONS, ModelSettings
from decoding_lab.settings.validation import Definitions
from models.text.prompts import BUILT_IN_TEMPLATES

# A control shows only under these conditions, which `static/catalog.js` tests, or where
# the setting of that name is on.
NEEDS = {
    "system_prompt": ["chat"],
    "chat_template_kwargs": ["chat"],
    "continue_final_message": ["messages"],  # which only a file can end with an answer
    **{name: ["sampling"] for name in ("top_k", "top_p", "min_p", "typical_p")},
    **{name: ["sampling"] for name in ("top_n_sigma", "mirostat_tau", "xtc_probability")},
    **{name: [switch] for switch, names in TUNED_BY.items() for name in names},
    **{name: [switch] for name, switch in FLAG_NEEDS.items()},
    "negative_prompt": ["guidance"],
    "drafter": ["speculation", "draft"],
    "draft_k": ["speculation"],
    "draft_schedule": ["speculation", "adaptive"],
    "verification": ["speculation"],
    "lora_scale": ["adapter"],
    "draft_lora_scale": ["speculation", "draft_adapter"],
}
KINDS = {"boolean": "switch", "string": "text", "array": "wide", "object": "wide"}

# The flags that the page may change. The hardware, the budgets and trust stay the operator's.
CONTEXT_FLAGS = ("enable_streaming", "start_size", "recent_size", "use_ntk", "alpha", "cache_8bit")
PAGE_FLAGS = (
    *LOCATIONS, *CONTEXT_FLAGS, "gguf_file", "chat_template",
    "dtype", "load_in_8bit", "load_in_4bit",
    "draft_dtype", "draft_model_load_in_8bit", "draft_model_load_in_4bit",
)  # fmt: skip
BATCH_OPTIONS = {
    "encoding": "File", "sheet": "File", "column": "Rows", "max_rows": "Rows",
    "num_ctx": "Passages", "max_seq_length": "Passages",
}  # fmt: skip


def _controls(group: type[Definitions]) -> dict[str, dict[str, Any]]:
    controls = {}
    for name, field in group.model_json_schema()["properties"].items():
        schema = field.get("anyOf", [field])[0]
        controls[name] = {
            "name": name,
            "help": field["description"],
            "kind": "short" if "enum" in schema else KINDS.get(schema["type"], "short"),
            "choices": schema.get("enum"),
            "needs": NEEDS.get(name, []),
        }
    return controls


def setting_controls() -> list[dict[str, Any]]:
    controls = _controls(Settings)
    for name in STRING_LISTS:
        controls[name]["kind"] = "lines"
        controls[name]["help"] += r" One on each line; \n is a line break."
    names = sorted(controls, key=lambda name: group_of(name) not in ("Guidance", "Speculation"))
    return [{**controls[name], "group": group_of(name)} for name in names]


def batch_controls() -> list[dict[str, Any]]:
    controls = _controls(Source)
    return [
        {**controls[name], "group": group, "kind": "short"} for name, group in BATCH_OPTIONS.items()
    ]


def flag_controls(listed: Sequence[str] | None) -> list[dict[str, Any]]:
    """With `listed`, a model is picked from those and cannot be typed."""
    controls = _controls(ModelSettings)
    for name in PAGE_FLAGS:
        control, is_draft = controls[name], name.startswith("draft_")
        control["group"] = "Draft" if is_draft else "Context" if name in CONTEXT_FLAGS else "Base"
        if is_draft and name != "draft_base_model":
            control["needs"] = ["drafted"]
        if name in LOCATIONS:
            others = {"base_model": [], "draft_base_model": ["auto", "none"]}.get(name, ["none"])
            control["kind"] = "wide"
            control["choices"] = None if listed is None else [*others, *listed]
    controls["gguf_file"]["kind"] = controls["chat_template"]["kind"] = "wide"
    if listed is not None:  # either could name any file
        controls["chat_template"]["choices"] = ["none", *BUILT_IN_TEMPLATES]
        del controls["gguf_file"]
    controls["draft_dtype"]["choices"].insert(0, "")
    return [controls[name] for name in PAGE_FLAGS if name in controls]
