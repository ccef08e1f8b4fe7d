"""No setting is silently ignored."""

from typing import Any

from decoding_lab.settings.definitions import TUNED_BY, Settings
from decoding_lab.settings.request import Request


def idle_prompt_settings(request: Request, defaults: dict[str, Any]) -> list[str]:
    warnings = []
    if request.chat_template_kwargs and not request.with_defaults(defaults).with_prompt:
        warnings.append("chat_template_kwargs has no effect in a raw completion.")
    if request.continue_final_message and not request.ends_with_assistant:
        warnings.append("continue_final_message has no effect: the last message is not an answer.")
    return warnings


def idle_settings(request: Request, defaults: dict[str, Any]) -> list[str]:
    """A warning for each setting that was changed but can have no effect."""
    speculation = ["drafter", "draft_k", "draft_schedule", "verification", "draft_lora_scale"]
    idle = []
    if request.guidance_scale == 1 and request.negative_prompt:
        idle.append((["negative_prompt"], "at guidance_scale 1. Try a scale of 1.5"))
    if request.temperature == 0:
        idle.append((["typical_p", "mirostat_tau", "xtc_probability"], "at temperature 0"))
    for switch, names in TUNED_BY.items():
        if not getattr(request, switch):
            idle.append((list(names), f"without {switch}"))
    if not request.speculative_sampling:
        idle.append((speculation, "without speculative_sampling"))
    elif request.draft_k > 0:
        idle.append((["draft_schedule"], "with a fixed draft_k"))
    if request.speculative_sampling and request.drafter == "lookup":
        idle.append((["draft_lora_scale"], "with the lookup drafter"))
    warnings = [
        f"{name} has no effect {reason}."
        for names, reason in idle
        for name in names
        if getattr(request, name) not in (Settings.model_fields[name].default, defaults.get(name))
    ]
    follows_clock = request.draft_schedule == "cost" and request.draft_k <= 0
    if request.speculative_sampling and request.verification == "rejection" and follows_clock:
        warnings.append("Under rejection, the cost schedule makes the text depend on the clock.")
    return warnings + idle_prompt_settings(request, defaults)
