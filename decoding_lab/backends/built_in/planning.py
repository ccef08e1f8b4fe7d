"""From a request to a task in tokens. Whatever cannot be honoured is refused or warned about."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from decoding.engine.task import Speculation, Task
from decoding.protocol import UNLIMITED, LabError
from decoding.sampling.sampler import Sampling
from decoding_lab.backends.encoding import Encoded, check_length, encode_request
from decoding_lab.backends.idle import idle_settings
from decoding_lab.settings.presets import LONGEST_OPEN_ANSWER, wants_rest_of_context, with_preset
from decoding_lab.settings.request import Request
from decoding_lab.settings.seeds import draw_seed

if TYPE_CHECKING:
    from decoding_lab.backends.built_in.backend import BuiltIn
    from decoding_lab.backends.built_in.setup import Setup


@dataclass(frozen=True)
class Plan:
    request: Request  # with every default resolved
    encoded: Encoded
    task: Task
    warnings: list[str]


def make_plan(request: Request, setup: Setup, backend: BuiltIn | None = None) -> Plan:
    """Without `backend`, checks all that can be known before the weights load."""
    defaults = setup.defaults(request)
    request, warnings = with_preset(request, setup.target.generation_config)
    warnings += idle_settings(request, defaults)
    request = request.with_defaults({**defaults, "seed": draw_seed()})
    _check_models(request, setup, backend)

    limit = setup.context_limit(setup.target)
    cache_size = backend.engine.cache_size if backend else setup.flags.cache_size
    encoded = encode_request(request, setup.target, limit)
    warnings += encoded.warnings
    lengths = _check_tokens(encoded, setup, limit)
    longest = max(lengths)
    if wants_rest_of_context(request):
        spare = ((cache_size or UNLIMITED) - sum(lengths)) // len(lengths)
        rest = min(limit - longest, UNLIMITED if setup.window else spare, LONGEST_OPEN_ANSWER)
        request = request.model_copy(update={"max_new_tokens": max(rest, 1)})
    max_tokens = min(request.max_new_tokens, limit - longest)
    if max_tokens < request.max_new_tokens:
        warnings.append(f"The context of {limit:,} leaves room for only {max_tokens:,} new tokens.")
    if request.prefix_text:
        check_length("prefix_text", encoded.prefix, limit, setup.flags.base_model)
    if len(encoded.prefix) > max_tokens:
        raise LabError(
            f"{'prefix_text' if request.prefix_text else 'prefix_token_ids'} has "
            f"{len(encoded.prefix)} tokens, and the answer may have {max_tokens}. "
            "Shorten it, or raise max_new_tokens."
        )
    task = Task(
        encoded.prompt,
        max_tokens,
        _sampling(request, setup.target.tokenizer),
        encoded.guidance,
        _speculation(request, setup, longest, max_tokens, warnings),
        encoded.prefix,
        setup.variant(setup.target, len(encoded.prompt), longest + max_tokens, request.lora_scale),
        request.top_logprobs,
        most_cached=setup.most_cached,
    )
    if task.may_slide and 2 * task.cache_tokens <= (cache_size or 0):
        task = replace(task, keeps_prompt=True)
    if cache_size and task.cache_tokens > cache_size:
        raise LabError(
            f"This request may need {task.cache_tokens:,} tokens of cache"
            f"{', in its two contexts' if task.guidance else ''}, and cache_size is "
            f"{cache_size:,}. Shorten the prompt, lower max_new_tokens, or raise cache_size."
        )
    return Plan(request, encoded, task, warnings)


def _check_tokens(encoded: Encoded, setup: Setup, limit: int) -> list[int]:
    """The length of each context."""
    contexts = {"prompt": encoded.prompt}
    if encoded.guidance:
        contexts["negative prompt"] = list(encoded.guidance.negative_prompt)
    for what, tokens in {**contexts, "prefix_text": encoded.prefix}.items():
        if (largest := max(tokens, default=0)) >= setup.target.vocab_size:
            raise LabError(
                f"The {what} has the token {setup.target.tokenizer.decode([largest])!r}, for which "
                f"the adapter {setup.flags.lora_model} has no embedding. Check tokenizer_path."
            )
    return [check_length(*context, limit, setup.flags.base_model) for context in contexts.items()]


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
                f"{name} must be 1: the adapter {getattr(flags, flag)} does more than add a "
                "LoRA to an unchanged base, so it cannot be scaled."
            )
    if request.speculative_sampling and backend and not backend.target.runner.can_rewind:
        raise LabError(
            f"speculative_sampling cannot be exact on {flags.base_model}: a "
            f"{setup.target.config.model_type} model's state cannot roll back. Turn it off."
        )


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
    drafter, length = setup.draft or setup.target, longest + max_tokens
    return Speculation(
        request.drafter,
        request.draft_k,
        request.draft_schedule,
        request.verification,
        reach,
        setup.variant(drafter, longest, length, request.draft_lora_scale),
    )
