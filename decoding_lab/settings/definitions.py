"""The request settings. Flags, file columns and the page's controls all derive from these."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    PlainSerializer,
    StringConstraints,
    model_validator,
)

from decoding.speculation.draft_length import LONGEST_DRAFT
from decoding_lab.settings.conditions import Condition, about, define, is_at_most, is_not, is_on
from decoding_lab.settings.processors import MOST_PROCESSORS, as_processors, fold_arguments, name_of
from decoding_lab.settings.validation import Definitions, from_json_text, one_or_many

LONGEST_TEXT = 2_000_000
Text = Annotated[str, StringConstraints(max_length=LONGEST_TEXT)]
TokenId = Annotated[int, Field(ge=0)]
StopString = Annotated[str, StringConstraints(min_length=1, max_length=1000)]
Name = Annotated[str, StringConstraints(max_length=100)]
STRING_LISTS = ("stop", "dry_sequence_breakers", "logits_processors")
BASE, DRAFT = "base", "draft"  # the models that need no name from the user

NEEDS_CHAT = is_on(
    "with_prompt", "needs a chat, and this is a raw completion. Turn with_prompt on.", refuses=True
)
IN_CHAT = is_on("with_prompt", "has no effect in a raw completion.")
AFTER_ANSWER = is_on("ends_with_assistant", "has no effect: the last message is not an answer.")
SAMPLING = is_not("temperature", 0, "has no effect at temperature 0.")
GUIDED = is_not("guidance_scale", 1, "has no effect at guidance_scale 1. Try a scale of 1.5.")
SPECULATING = is_on("speculative_sampling")
ADAPTIVE = is_at_most("draft_k", 0, "has no effect with a fixed draft_k.")
DRAFTED_BY_MODEL = is_not("drafter", "lookup", "has no effect with the lookup drafter.")
NEEDS_DRAFT = is_on(
    "has_draft",
    "needs a draft model with the same tokenizer. Load one with draft_base_model, or leave it out.",
    refuses=True,
)
NEEDS_ADAPTER = is_on("has_adapter", "needs an adapter. Load one with lora_model.", refuses=True)
NEEDS_DRAFT_ADAPTER = is_on(
    "draft_has_adapter", "needs an adapter. Load one with draft_lora_model.", refuses=True
)


def _setting(
    default: Any,
    group: str,
    description: str,
    *needs: Condition,
    keeps_tokens: bool = False,
    **limits: Any,
) -> Any:
    """`keeps_tokens` marks a setting that cannot make two lanes choose different tokens."""
    extra = {"group": group, "keeps_tokens": keeps_tokens}
    return define(default, description, *needs, json_schema_extra=extra, **limits)


class Settings(Definitions):
    """All that a request may set, beside its prompt."""

    use_model: Name = _setting(
        BASE, "Model", "Which loaded model answers: base, draft, or the name of an extra_model."
    )
    lane_name: Name | None = _setting(
        None, "Model", "A label for this lane, on the page and in tables.", keeps_tokens=True
    )

    with_prompt: bool | None = _setting(
        None,
        "Prompt",
        "Wrap the prompt as a chat turn. By default, on if the model has a template.",
    )
    system_prompt: Text | None = _setting(
        None, "Prompt", "The system prompt. By default, the template's own.", NEEDS_CHAT
    )
    continue_final_message: bool | None = _setting(
        None,
        "Prompt",
        "Go on from a last message that is the assistant's. By default, on.",
        AFTER_ANSWER,
    )
    chat_template_kwargs: Annotated[
        dict[str, JsonValue] | None, BeforeValidator(from_json_text)
    ] = _setting(
        None,
        "Prompt",
        'Variables for the chat template, as in {"enable_thinking": false}.',
        IN_CHAT,
    )
    prefix_text: Text | None = _setting(
        None,
        "Prompt",
        "The answer starts with this text, as if it had sampled it.",
        keeps_tokens=True,
    )
    prefix_token_ids: Annotated[list[TokenId] | None, BeforeValidator(from_json_text)] = _setting(
        None,
        "Prompt",
        "The answer starts with these tokens, as if it had sampled them.",
        keeps_tokens=True,
    )

    preset: Literal["lab", "model", "neutral"] = _setting(
        "lab",
        "Sampling",
        "Where unset settings come from: these defaults, the model's generation_config.json, or "
        "plain sampling to the end of the context.",
        keeps_tokens=True,
    )
    temperature: float = _setting(
        0.2, "Sampling", "Higher is more varied; 0 always takes the likeliest token.", ge=0, le=100
    )
    top_k: int = _setting(
        40,
        "Sampling",
        "Keep this many of the likeliest tokens; 0 keeps all.",
        SAMPLING,
        ge=0,
        le=10_000_000,
    )
    top_p: float = _setting(
        0.9,
        "Sampling",
        "Keep the likeliest tokens that hold this much; 1 keeps all.",
        SAMPLING,
        gt=0,
        le=1,
    )
    min_p: float = _setting(
        0.0,
        "Sampling",
        "Drop tokens under this share of the likeliest; 0 is off.",
        SAMPLING,
        ge=0,
        le=1,
    )
    typical_p: float = _setting(
        1.0,
        "Sampling",
        "Keep the most typical tokens that hold this much; 1 is off.",
        SAMPLING,
        gt=0,
        le=1,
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
        SAMPLING,
        ge=0,
        le=100,
    )
    mirostat_tau: float = _setting(
        0.0,
        "More samplers",
        "Mirostat v2's target surprise, in bits; 0 is off. It acts after temperature, top_k and "
        "top_p, so set those to 1, 0 and 1 for Mirostat alone.",
        SAMPLING,
        ge=0,
        le=100,
    )
    mirostat_eta: float = _setting(
        0.1, "More samplers", "Mirostat's learning rate.", is_on("mirostat_tau"), ge=0, le=10
    )
    xtc_probability: float = _setting(
        0.0, "More samplers", "How often XTC drops the top choices; 0 is off.", SAMPLING, ge=0, le=1
    )
    xtc_threshold: float = _setting(
        0.1,
        "More samplers",
        "Of the tokens this likely, XTC keeps only the last.",
        is_on("xtc_probability"),
        gt=0,
        le=1,
    )
    dry_multiplier: float = _setting(
        0.0,
        "More samplers",
        "DRY's penalty for extending a repeat; 0 is off, 0.8 usual.",
        ge=0,
        le=100,
    )
    dry_base: float = _setting(
        1.75,
        "More samplers",
        "DRY's penalty grows by this for each token repeated.",
        is_on("dry_multiplier"),
        ge=1,
        le=100,
    )
    dry_allowed_length: int = _setting(
        2,
        "More samplers",
        "DRY lets a repeat reach this many tokens.",
        is_on("dry_multiplier"),
        ge=1,
        le=50,
    )
    dry_sequence_breakers: Annotated[list[StopString], BeforeValidator(one_or_many)] = _setting(
        ["\n", ":", '"', "*"],
        "More samplers",
        "DRY sees no repeat across these.",
        is_on("dry_multiplier"),
        max_length=64,
    )

    logits_processors: Annotated[
        list[Annotated[Any, PlainSerializer(name_of, when_used="json")]] | None,
        BeforeValidator(as_processors),
    ] = _setting(
        None,
        "Your own ideas",
        "Processors from the plug-in, by name. They change the scores after the penalties.",
        max_length=MOST_PROCESSORS,
    )
    processor_args: Annotated[
        dict[str, dict[str, JsonValue]] | None, BeforeValidator(from_json_text)
    ] = _setting(None, "Your own ideas", 'Their arguments, as in {"no_letter": {"strength": 3}}.')

    max_new_tokens: int = _setting(
        400, "Length", "The longest answer, in tokens.", keeps_tokens=True, ge=1, le=1_000_000
    )
    stop: Annotated[list[StopString] | None, BeforeValidator(one_or_many)] = _setting(
        None,
        "Length",
        "Strings that end the answer, and are left out of it.",
        keeps_tokens=True,
        max_length=64,
    )
    ignore_eos: bool = _setting(
        False, "Length", "Go on past the model's end tokens.", keeps_tokens=True
    )

    guidance_scale: float = _setting(
        1.0, "Guidance", "Above 1 moves away from the negative prompt; 1 is off.", ge=-100, le=100
    )
    negative_prompt: Text | None = _setting(
        None,
        "Guidance",
        "What to move away from. In a chat it takes the system prompt's place. "
        "With none, guidance strengthens the prompt itself.",
        GUIDED,
    )

    speculative_sampling: bool = _setting(
        False,
        "Speculation",
        "Draft tokens cheaply, and check several in one pass.",
        keeps_tokens=True,
    )
    drafter: Literal["model", "lookup"] | None = _setting(
        None,
        "Speculation",
        "The draft model, if one is loaded, or copying from the context.",
        SPECULATING,
        NEEDS_DRAFT,
        keeps_tokens=True,
    )
    draft_k: int = _setting(
        -1,
        "Speculation",
        "A fixed draft length; 0 or less adapts.",
        SPECULATING,
        keeps_tokens=True,
        le=LONGEST_DRAFT,
    )
    draft_schedule: Literal["cost", "heuristic"] | None = _setting(
        None,
        "Speculation",
        "How the length adapts: by measured cost, or by the last round (rejection's default).",
        SPECULATING,
        ADAPTIVE,
        keeps_tokens=True,
    )
    verification: Literal["coupled", "rejection"] = _setting(
        "coupled",
        "Speculation",
        "coupled keeps the very same text; rejection, the distribution.",
        SPECULATING,
    )

    lora_scale: float = _setting(
        1.0,
        "Adapter",
        "The adapter's strength; 0 is the base model.",
        NEEDS_ADAPTER,
        ge=-100,
        le=100,
    )
    draft_lora_scale: float = _setting(
        1.0,
        "Adapter",
        "The strength of the draft's adapter.",
        NEEDS_DRAFT_ADAPTER,
        SPECULATING,
        DRAFTED_BY_MODEL,
        keeps_tokens=True,
        ge=-100,
        le=100,
    )

    top_logprobs: int = _setting(
        0,
        "Trace",
        "Above 0, record each token's trace with this many alternatives.",
        keeps_tokens=True,
        ge=0,
        le=100,
    )

    @model_validator(mode="before")
    @classmethod
    def _takes_dotted_arguments(cls, values: Any) -> Any:
        return fold_arguments(values) if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _has_one_prefix(self) -> Self:
        if self.prefix_text and self.prefix_token_ids:
            raise ValueError("Give prefix_text or prefix_token_ids, not both.")
        return self


def group_of(name: str) -> str:
    return str(about(Settings, name)["group"])
