"""The request settings. Flags, file columns and the page's controls all derive from these."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, StringConstraints, model_validator

from decoding.speculation.draft_length import LONGEST_DRAFT
from decoding_lab.settings.validation import Definitions, from_json_text

LONGEST_TEXT = 2_000_000
Text = Annotated[str, StringConstraints(max_length=LONGEST_TEXT)]
TokenId = Annotated[int, Field(ge=0)]
StopString = Annotated[str, StringConstraints(min_length=1, max_length=1000)]
# Settings that do nothing until another is on.
TUNED_BY = {
    "mirostat_tau": ("mirostat_eta",),
    "xtc_probability": ("xtc_threshold",),
    "dry_multiplier": ("dry_base", "dry_allowed_length", "dry_sequence_breakers"),
}
STRING_LISTS = ("stop", "dry_sequence_breakers")


def _setting(default: Any, group: str, description: str, **limits: Any) -> Any:
    return Field(default, description=description, json_schema_extra={"group": group}, **limits)


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Settings(Definitions):
    with_prompt: bool | None = _setting(
        None,
        "Prompt",
        "Wrap the prompt as a chat turn. By default, on if the model has a template.",
    )
    system_prompt: Text | None = _setting(
        None, "Prompt", "The system prompt. By default, the template's own."
    )
    continue_final_message: bool | None = _setting(
        None, "Prompt", "Go on from a last message that is the assistant's. By default, on."
    )
    chat_template_kwargs: Annotated[
        dict[str, JsonValue] | None, BeforeValidator(from_json_text)
    ] = _setting(
        None, "Prompt", 'Variables for the chat template, as in {"enable_thinking": false}.'
    )
    prefix_text: Text | None = _setting(
        None, "Prompt", "The answer starts with this text, as if it had sampled it."
    )
    prefix_token_ids: Annotated[list[TokenId] | None, BeforeValidator(from_json_text)] = _setting(
        None, "Prompt", "The answer starts with these tokens, as if it had sampled them."
    )

    preset: Literal["lab", "model", "neutral"] = _setting(
        "lab",
        "Sampling",
        "Where unset settings come from: these defaults, the model's generation_config.json, or "
        "plain sampling to the end of the context.",
    )
    temperature: float = _setting(
        0.2, "Sampling", "Higher is more varied; 0 always takes the likeliest token.", ge=0, le=100
    )
    top_k: int = _setting(
        40, "Sampling", "Keep this many of the likeliest tokens; 0 keeps all.", ge=0, le=10_000_000
    )
    top_p: float = _setting(
        0.9, "Sampling", "Keep the likeliest tokens that hold this much; 1 keeps all.", gt=0, le=1
    )
    min_p: float = _setting(
        0.0, "Sampling", "Drop tokens under this share of the likeliest; 0 is off.", ge=0, le=1
    )
    typical_p: float = _setting(
        1.0, "Sampling", "Keep the most typical tokens that hold this much; 1 is off.", gt=0, le=1
    )
    seed: int | None = _setting(
        None, "Sampling", "The same seed gives the same text. By default, drawn.", ge=0, lt=2**63
    )

    repetition_penalty: float = _setting(
        1.1, "Penalties", "Discourage tokens of the prompt and answer; 1 is off.", ge=0.01, le=100
    )
    presence_penalty: float = _setting(
        0.0, "Penalties", "Taken off each token that the answer already has.", ge=-100, le=100
    )
    frequency_penalty: float = _setting(
        0.0, "Penalties", "Taken off a token for each time the answer has it.", ge=-100, le=100
    )
    logit_bias: Annotated[
        dict[TokenId, Annotated[float, Field(ge=-1e9, le=1e9)]] | None,
        BeforeValidator(from_json_text),
    ] = _setting(None, "Penalties", 'Added to the scores of token ids, as in {"504": -100}.')

    top_n_sigma: float = _setting(
        0.0,
        "More samplers",
        "Keep scores within this many deviations of the top; 0 is off.",
        ge=0,
        le=100,
    )
    mirostat_tau: float = _setting(
        0.0,
        "More samplers",
        "Mirostat v2's target surprise, in bits; 0 is off. It acts after temperature, top_k and "
        "top_p, so set those to 1, 0 and 1 for Mirostat alone.",
        ge=0,
        le=100,
    )
    mirostat_eta: float = _setting(0.1, "More samplers", "Mirostat's learning rate.", ge=0, le=10)
    xtc_probability: float = _setting(
        0.0, "More samplers", "How often XTC drops the top choices; 0 is off.", ge=0, le=1
    )
    xtc_threshold: float = _setting(
        0.1, "More samplers", "Of the tokens this likely, XTC keeps only the last.", gt=0, le=1
    )
    dry_multiplier: float = _setting(
        0.0,
        "More samplers",
        "DRY's penalty for extending a repeat; 0 is off, 0.8 usual.",
        ge=0,
        le=100,
    )
    dry_base: float = _setting(
        1.75, "More samplers", "DRY's penalty grows by this for each token repeated.", ge=1, le=100
    )
    dry_allowed_length: int = _setting(
        2, "More samplers", "DRY lets a repeat reach this many tokens.", ge=1, le=50
    )
    dry_sequence_breakers: Annotated[list[StopString], BeforeValidator(_one_or_many)] = _setting(
        ["\n", ":", '"', "*"], "More samplers", "DRY sees no repeat across these.", max_length=64
    )

    max_new_tokens: int = _setting(
        400, "Length", "The longest answer, in tokens.", ge=1, le=1_000_000
    )
    stop: Annotated[list[StopString] | None, BeforeValidator(_one_or_many)] = _setting(
        None, "Length", "Strings that end the answer, and are left out of it.", max_length=64
    )
    ignore_eos: bool = _setting(False, "Length", "Go on past the model's end tokens.")

    guidance_scale: float = _setting(
        1.0, "Guidance", "Above 1 moves away from the negative prompt; 1 is off.", ge=-100, le=100
    )
    negative_prompt: Text | None = _setting(
        None,
        "Guidance",
        "What to move away from. In a chat it takes the system prompt's place. "
        "With none, guidance strengthens the prompt itself.",
    )

    speculative_sampling: bool = _setting(
        False, "Speculation", "Draft tokens cheaply, and check several in one pass."
    )
    drafter: Literal["model", "lookup"] | None = _setting(
        None, "Speculation", "The draft model, if one is loaded, or copying from the context."
    )
    draft_k: int = _setting(
        -1, "Speculation", "A fixed draft length; 0 or less adapts.", le=LONGEST_DRAFT
    )
    draft_schedule: Literal["cost", "heuristic"] | None = _setting(
        None,
        "Speculation",
        "How the length adapts: by measured cost, or by the last round (rejection's default).",
    )
    verification: Literal["coupled", "rejection"] = _setting(
        "coupled", "Speculation", "coupled keeps the very same text; rejection, the distribution."
    )

    lora_scale: float = _setting(
        1.0, "Adapter", "The adapter's strength; 0 is the base model.", ge=-100, le=100
    )
    draft_lora_scale: float = _setting(
        1.0, "Adapter", "The strength of the draft's adapter.", ge=-100, le=100
    )

    top_logprobs: int = _setting(
        0, "Trace", "Above 0, record each token's trace with this many alternatives.", ge=0, le=100
    )

    @model_validator(mode="after")
    def _has_one_prefix(self) -> Self:
        if self.prefix_text and self.prefix_token_ids:
            raise ValueError("Give prefix_text or prefix_token_ids, not both.")
        return self


def group_of(name: str) -> str:
    extra = Settings.model_fields[name].json_schema_extra
    assert isinstance(extra, dict)
    return str(extra["group"])
