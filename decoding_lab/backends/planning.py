"""From a request to a task in tokens. Whatever cannot be honoured is refused or warned about."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from decoding.protocol import LabError
from decoding.sampling import Sampling
from decoding.task import Guidance, Speculation, Task
from decoding_lab.backends.idle import idle_settings
from decoding_lab.request import Request
from decoding_lab.seeds import draw_seed
from models.prompts import encode_chat, encode_text

if TYPE_CHECKING:
    from decoding_lab.backends.built_in import BuiltIn
    from decoding_lab.backends.setup import Setup

FAR_PAST = 2  # times the context


@dataclass(frozen=True)
class Plan:
    request: Request  # with every default resolved
    task: Task
    warnings: list[str]


def make_plan(request: Request, setup: Setup, backend: BuiltIn | None = None) -> Plan:
    """Without `backend`, checks all that can be known before the weights load."""
    defaults = setup.defaults(request)
    warnings = idle_settings(request, defaults)
    request = request.with_defaults({**defaults, "seed": draw_seed()})
    _check_models(request, setup, backend)

    limit, model = setup.context_limit(setup.target), setup.flags.base_model
    prompt, guidance = encode_request(request, setup.target.tokenizer, limit)
    longest = check_length("prompt", prompt, limit, model)
    if guidance:
        negative = check_length("negative prompt", guidance.negative_prompt, limit, model)
        longest = max(longest, negative)
    max_tokens = min(request.max_new_tokens, limit - longest)
    if max_tokens < request.max_new_tokens:
        warnings.append(f"The context of {limit:,} leaves room for only {max_tokens:,} new tokens.")
    prefix = request.prefix_token_ids or []
    if len(prefix) > max_tokens:
        raise LabError(
            f"prefix_token_ids has {len(prefix)} tokens, and the answer may have {max_tokens}. "
            "Shorten it, or raise max_new_tokens."
        )
    task = Task(
        prompt,
        max_tokens,
        _sampling(request, setup.target.tokenizer),
        guidance,
        _speculation(request, setup, longest, max_tokens, warnings),
        prefix,
        setup.variant(setup.target, longest + max_tokens, request.lora_scale),
        request.top_logprobs,
        most_cached=setup.most_cached,
    )
    cache_size = backend.engine.cache_size if backend else setup.flags.cache_size
    if task.may_slide and 2 * task.cache_tokens <= (cache_size or 0):
        task = replace(task, keeps_prompt=True)
    if cache_size and task.cache_tokens > cache_size:
        raise LabError(
            f"This request may need {task.cache_tokens:,} tokens of cache"
            f"{', in its two contexts' if guidance else ''}, and cache_size is {cache_size:,}. "
            "Shorten the prompt, lower max_new_tokens, or raise cache_size."
        )
    return Plan(request, task, warnings)


def _sampling(request: Request, tokenizer: Any) -> Sampling:
    # After a letter, so that each is the token that it would be in running text.
    breakers = [
        tokenizer.encode(f"a{text}", add_special_tokens=False)[-1]
        for text in (request.dry_sequence_breakers if request.dry_multiplier else ())
    ]
    settings: dict[str, Any] = {
        field.name: getattr(request, field.name) for field in fields(Sampling)
    }
    settings.update(logit_bias=request.logit_bias or {}, dry_sequence_breakers=breakers)
    return Sampling(**settings)


def _check_models(request: Request, setup: Setup, backend: BuiltIn | None) -> None:
    flags = setup.flags
    vocab_size = setup.target.vocab_size
    for name in ("logit_bias", "prefix_token_ids"):
        if (largest := max(getattr(request, name) or [0])) >= vocab_size:
            raise LabError(f"{name} has token {largest}, but the ids end at {vocab_size - 1}.")
    if request.speculative_sampling and request.drafter == "model" and not setup.draft:
        raise LabError(
            "drafter model needs a draft. Load one with draft_base_model, or use lookup."
        )
    for name, flag, model in (
        ("lora_scale", "lora_model", backend and backend.target),
        ("draft_lora_scale", "draft_lora_model", backend and backend.draft),
    ):
        if getattr(request, name) != 1 and not getattr(flags, flag):
            raise LabError(f"{name} needs an adapter. Load one with {flag}.")
        if getattr(request, name) != 1 and model and not model.lora_is_scalable:
            raise LabError(
                f"{name} must be 1: the adapter {getattr(flags, flag)} replaces whole modules, "
                "or is not a plain LoRA, so it cannot be scaled."
            )
    if request.speculative_sampling and backend and not backend.target.runner.can_rewind:
        raise LabError(
            f"speculative_sampling cannot be exact on {flags.base_model}: a "
            f"{setup.target.config.model_type} model's state cannot roll back. Turn it off."
        )


def encode_request(
    request: Request, tokenizer: Any, limit: int
) -> tuple[list[int], Guidance | None]:
    """A prompt that is far past `limit` is not tokenized to its end."""
    (system, turns), enough = request.conversation(), FAR_PAST * limit
    if request.with_prompt:
        prompt = encode_chat(tokenizer, system, turns, enough)
    else:
        prompt = encode_text(tokenizer, request.prompt or "", enough)
    if request.guidance_scale == 1:
        return prompt, None
    if not request.negative_prompt:
        negative = prompt[-1:]
    elif request.with_prompt:
        negative = encode_chat(tokenizer, request.negative_prompt, turns, enough)
    else:
        negative = encode_text(tokenizer, request.negative_prompt, enough)
    return prompt, Guidance(negative, request.guidance_scale)


def check_length(what: str, tokens: Sequence[int], limit: int, model: str) -> int:
    if not tokens:
        raise LabError(f"The {what} has no tokens in this model's tokenizer. Write more.")
    if len(tokens) >= limit:
        count = (
            f"over {FAR_PAST * limit:,}" if len(tokens) > FAR_PAST * limit else f"{len(tokens):,}"
        )
        raise LabError(
            f"The {what} takes {count} tokens, and the context of {model} holds {limit:,}, "
            "answer included. Shorten it."
        )
    return len(tokens)


def _speculation(
    request: Request, setup: Setup, longest: int, max_tokens: int, warnings: list[str]
) -> Speculation | None:
    if not request.speculative_sampling:
        return None
    assert request.drafter and request.draft_schedule
    if setup.window and request.draft_k >= setup.window.recent:
        raise LabError(
            f"A window with recent_size {setup.window.recent} is too small for a draft of "
            f"{request.draft_k} and the token before it. Lower draft_k, or raise recent_size."
        )
    reach = max_tokens
    if setup.draft and request.drafter == "model":
        reach = setup.context_limit(setup.draft) - longest
        if reach < max_tokens - 1:
            warnings.append(
                f"Drafting ends at the draft's context of {setup.context_limit(setup.draft):,}."
            )
    return Speculation(
        request.drafter,
        request.draft_k,
        request.draft_schedule,
        request.verification,
        reach,
        setup.variant(setup.draft or setup.target, longest + max_tokens, request.draft_lora_scale),
    )
