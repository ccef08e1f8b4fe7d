"""The page's controls, from the definitions of the settings."""

from collections.abc import Sequence
from typing import Any

from decoding_lab.bulk.source import Source
from decoding_lab.model_settings import LOCATIONS, ModelSettings
from decoding_lab.settings import Settings, group_of
from decoding_lab.validation import Definitions

# A control shows only under these conditions, which `static/catalog.js` tests.
NEEDS = {
    "system_prompt": ["chat"],
    **{name: ["sampling"] for name in ("top_k", "top_p", "min_p", "typical_p")},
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
PAGE_FLAGS = (
    *LOCATIONS, "dtype", "load_in_8bit", "load_in_4bit",
    "draft_dtype", "draft_model_load_in_8bit", "draft_model_load_in_4bit",
)  # fmt: skip
BATCH_OPTIONS = ("column", "max_rows", "num_ctx", "max_seq_length")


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
    controls["stop"]["kind"] = "lines"
    controls["stop"]["help"] += r" One on each line; \n is a line break."
    names = sorted(controls, key=lambda name: group_of(name) not in ("Guidance", "Speculation"))
    return [{**controls[name], "group": group_of(name)} for name in names]


def batch_controls() -> list[dict[str, Any]]:
    controls = _controls(Source)
    groups = ("Rows", "Rows", "Passages", "Passages")
    return [
        {**controls[name], "group": group, "kind": "short"}
        for name, group in zip(BATCH_OPTIONS, groups, strict=True)
    ]


def flag_controls(listed: Sequence[str] | None) -> list[dict[str, Any]]:
    """With `listed`, a model is picked from those and cannot be typed."""
    controls = _controls(ModelSettings)
    for name in PAGE_FLAGS:
        control, is_draft = controls[name], name.startswith("draft_")
        control["group"] = "Draft" if is_draft else "Base"
        control["needs"] = ["drafted"] if is_draft and name != "draft_base_model" else []
        if name in LOCATIONS:
            others = {"base_model": [], "draft_base_model": ["auto", "none"]}.get(name, ["none"])
            control["kind"] = "wide"
            control["choices"] = None if listed is None else [*others, *listed]
    return [controls[name] for name in PAGE_FLAGS]
