"""From model flags to loaded models, in two stages, so that mistakes show before weights load."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from decoding.decoder import Decoder
from decoding.engine import Limits
from decoding.protocol import REWIND_TOKENS, UNLIMITED, LabError, Variant
from decoding_lab.backends.generation import Generation
from decoding_lab.backends.planning import encode_request, make_plan
from decoding_lab.backends.protocol import Run, Unavailable
from decoding_lab.model_settings import ModelSettings
from decoding_lab.settings import Request
from models.checkpoint import Checkpoint, ModelSpec
from models.hardware import Hardware
from models.loading import LoadedModel, Loader, check_memory
from models.positions import Window
from models.quiet import silence_libraries

CACHE_SHARE_OF_FREE_MEMORY = 0.7
# Finished requests may fill a budget that was asked for, but not one that is merely what was free.
KEPT_SHARE_OF_CACHE, LEAST_KEPT_TOKENS = 0.25, 8192
MOST_AUTO_STRETCH = 8  # times the trained length


def _bits(eight: bool, four: bool) -> Literal[4, 8] | None:
    return 8 if eight else 4 if four else None


@dataclass(frozen=True)
class Loaded:
    """The built-in engine as a back end."""

    setup: "Setup"
    target: LoadedModel
    draft: LoadedModel | None
    decoder: Decoder
    description: dict[str, Any]  # the model flags as resolved

    def plan(self, request: Request, starts_warm: bool = False) -> Callable[[], Run]:
        plan = make_plan(request, self.setup, self)
        plan = replace(plan, task=replace(plan.task, starts_warm=starts_warm))
        return lambda: Generation(plan, self.setup.target, self.decoder, self.description)

    def measure(self, request: Request) -> tuple[int, int]:
        request = request.with_defaults(self.setup.defaults(request))
        prompt, guidance = encode_request(request, self.setup.target.tokenizer)
        lengths = [len(prompt), len(guidance.negative_prompt)] if guidance else [len(prompt)]
        budget = self.decoder.engine.cache_size // len(lengths)
        limit = self.setup.context_limit(self.setup.target)
        return max(lengths), limit if self.setup.most_cached <= budget else min(limit, budget)

    def advance(self) -> None:
        self.decoder.engine.advance()

    def close(self, reason: str) -> None:
        self.decoder.engine.close(Unavailable(reason))


class Setup:
    """Configurations and tokenizers, checked against each other and the hardware."""

    def __init__(self, flags: ModelSettings, reclaimable_bytes: int = 0) -> None:
        """`reclaimable_bytes` are held by a model that this one will replace."""
        silence_libraries()
        self.flags = flags
        gpus = tuple(dict.fromkeys(map(int, flags.gpus.split(",")))) if flags.gpus else None
        self.hardware = Hardware.choose(gpus, flags.only_cpu)
        self.window = (
            Window(flags.start_size, flags.recent_size) if flags.enable_streaming else None
        )
        self.most_cached = self.window.capacity if self.window else UNLIMITED  # tokens in a context
        self.target = Checkpoint(
            ModelSpec(
                flags.base_model,
                flags.lora_model,
                flags.tokenizer_path,
                _bits(flags.load_in_8bit, flags.load_in_4bit),
                flags.dtype,
                flash_attention=flags.use_flash_attention_2,
                trust_remote_code=flags.trust_remote_code,
                window=self.window,
                uses_ntk=flags.use_ntk,
                cache_8bit=flags.cache_8bit,
            )
        )
        self.draft = Checkpoint(self._draft_spec(flags.draft)) if flags.draft else None
        if self.draft:
            self.draft.check_drafts_for(self.target)
        self._loaders = [Loader(c, self.hardware) for c in (self.target, self.draft) if c]
        for checkpoint in filter(None, (self.target, self.draft)):
            self._check_window(checkpoint)
        self.weight_bytes = sum(loader.expected_bytes for loader in self._loaders)
        check_memory(self.weight_bytes, reclaimable_bytes, self.hardware)

    def _draft_spec(self, base: str) -> ModelSpec:
        flags = self.flags
        bits = _bits(flags.draft_model_load_in_8bit, flags.draft_model_load_in_4bit)
        inherited = "auto" if bits and flags.dtype == "int8" else flags.dtype
        return replace(
            self.target.spec,
            base=base,
            lora=flags.draft_lora_model,
            tokenizer=flags.draft_tokenizer_path,
            bits=bits,
            dtype=flags.draft_dtype or inherited,
            is_draft=True,
        )

    def _check_window(self, checkpoint: Checkpoint) -> None:
        if self.window and self.window.size > (reach := self._reach(checkpoint)):
            raise LabError(
                f"start_size and recent_size come to {self.window.size:,} tokens, and the context "
                f"of {checkpoint.spec.base} holds {reach:,}. Lower recent_size."
            )

    def _reach(self, checkpoint: Checkpoint) -> int:
        """The most tokens that one token may attend to."""
        stretch = MOST_AUTO_STRETCH if self.flags.alpha == "auto" else self.flags.alpha
        return int(checkpoint.context_limit * (stretch if self.flags.use_ntk else 1))

    def context_limit(self, checkpoint: Checkpoint) -> int:
        return UNLIMITED if self.window else self._reach(checkpoint)

    def defaults(self, request: Request) -> dict[str, Any]:
        return {
            "with_prompt": bool(self.target.tokenizer.chat_template or request.messages),
            "drafter": "model" if self.draft else "lookup",
            "draft_schedule": "cost" if request.verification == "coupled" else "heuristic",
        }

    def check(self, request: Request) -> None:
        make_plan(request, self)

    def variant(self, checkpoint: Checkpoint, length: int, lora_scale: float = 1.0) -> Variant:
        """For a request whose prompt and answer come to `length` tokens."""
        if self.flags.alpha != "auto":
            return Variant(lora_scale, self.flags.alpha)
        seen = min(length, self.window.size if self.window else self._reach(checkpoint))
        return Variant(lora_scale, max(2 * seen / checkpoint.context_limit - 1, 1.0))

    def load(self) -> Loaded:
        models = [loader.load() for loader in self._loaders]
        target, draft = models[0], models[1] if self.draft else None
        if draft and not draft.runner.can_rewind:
            raise LabError(
                f"{self.flags.draft} cannot be a draft: its recurrent state cannot roll back. "
                "Choose a draft that uses attention alone."
            )
        token_bytes = max(sum(model.kv_token_bytes for model in models), 1)
        affordable = int(self.hardware.free_bytes() * CACHE_SHARE_OF_FREE_MEMORY / token_bytes)
        most_needed = 2 * self.flags.max_batch_size * (self._reach(self.target) + REWIND_TOKENS)
        cache_size = self.flags.cache_size or min(affordable, most_needed)
        description = {
            **self.flags.model_dump(),
            "dtype": target.dtype,
            "draft_base_model": self.flags.draft,
            "draft_dtype": draft and draft.dtype,
            "cache_size": cache_size,
            "device": self.hardware.device,
        }
        draft_runner = draft.runner if draft else None
        kept = self.flags.cache_size or max(
            int(cache_size * KEPT_SHARE_OF_CACHE), LEAST_KEPT_TOKENS
        )
        limits = Limits(cache_size, kept, self.flags.max_batch_size)
        decoder = Decoder(target.runner, draft_runner, limits)
        return Loaded(self, target, draft, decoder, description)
