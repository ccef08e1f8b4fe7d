"""The figures that people read off a record, worded the same everywhere."""

from typing import Any

from decoding_lab.records import Record


def speed_line(record: Record) -> str:
    stats = record["stats"]
    parts = [f"{stats['new_tokens']} tokens"]
    if stats["tokens_per_second"]:
        parts.append(f"{stats['tokens_per_second']:.1f} tokens/s")
    if stats["first_token_seconds"] is not None:
        parts.append(f"first after {stats['first_token_seconds']:.2f} s")
    if stats["drafted"]:
        sampled = stats["new_tokens"] - stats.get("prefix_tokens", 0)
        parts.append(f"{stats['accepted'] / stats['drafted']:.0%} of drafts accepted")
        parts.append(f"{sampled / stats['target_passes']:.2f} tokens a pass")
    return ", ".join(parts)


def first_difference(record: Record, reference: Record) -> int | None:
    """The index of the first token at which both have a token, and not the same."""
    pairs = zip(record["token_ids"], reference["token_ids"], strict=False)
    return next((index for index, (ours, theirs) in enumerate(pairs) if ours != theirs), None)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"


def model_name(model: dict[str, Any]) -> str:
    return str(model.get("lora_model") or model["base_model"])


def model_line(model: dict[str, Any]) -> str:
    def describe(name: str, lora: str | None, prefix: str, dtype: str) -> str:
        bits = [f"{n}-bit" for n in (4, 8) if model[f"{prefix}load_in_{n}bit"]]
        return f"{name}{f' + {lora}' if lora else ''} ({', '.join([*bits, dtype])})"

    base = "/".join(filter(None, (model["base_model"], model.get("gguf_file"))))
    line = describe(base, model["lora_model"], "", model["dtype"])
    if draft := model["draft_base_model"]:
        draft = describe(draft, model["draft_lora_model"], "draft_model_", model["draft_dtype"])
        line += f" with the draft {draft}"
    return f"{line} on {model['device']}"
