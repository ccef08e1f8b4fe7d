"""What the model flags ask of the built-in engine, checked before any weights load."""

from dataclasses import replace
from typing import Any, Literal

from decoding.protocol import UNLIMITED, LabError, Variant
from decoding_lab.backends.built_in.backend import BuiltIn
from decoding_lab.backends.built_in.planning import make_plan
from decoding_lab.settings.model_flags import ModelSettings
from decoding_lab.settings.request import Request
from models.cache.positions import Window
from models.loading import hub
from models.loading.checkpoint import Checkpoint
from models.loading.hardware import Hardware
from models.loading.load_plan import Recipe
from models.loading.quiet import silence_libraries
from models.loading.spec import ModelSpec
from models.loading.weights import load_model

MOST_AUTO_STRETCH = 8  # times the trained length


def _bits(eight: bool, four: bool) -> Literal[4, 8] | None:
    return 8 if eight else 4 if four else None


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
        self.target = Checkpoint(self._target_spec())
        self.draft = Checkpoint(self._draft_spec(flags.draft)) if flags.draft else None
        if self.draft:
            self.draft.check_drafts_for(self.target)
        self.recipes = {c: Recipe(c, self.hardware) for c in (self.target, self.draft) if c}
        for checkpoint in self.recipes:
            self._check_window(checkpoint)
        self.warnings = self._idle_flags() + [w for r in self.recipes.values() for w in r.warnings]
        footprints = [recipe.footprint for recipe in self.recipes.values()]
        self.weight_bytes = sum(footprint.resident for footprint in footprints)
        self.peak_bytes = self.weight_bytes + max(f.peak - f.resident for f in footprints)
        self.hardware.check_room(self.peak_bytes, reclaimable_bytes)

    def _idle_flags(self) -> list[str]:
        """Other tools' commands carry these to every machine, so they only warn."""
        flags, warnings = self.flags, []
        if flags.alpha != "auto" and not flags.use_ntk:
            warnings.append("alpha has no effect without use_ntk.")
        for name in ("gpus", "use_flash_attention_2"):
            if getattr(flags, name) and self.hardware.kind != "cuda":
                warnings.append(f"{name} has no effect, as no CUDA GPU is in use.")
        return warnings

    def _target_spec(self) -> ModelSpec:
        flags = self.flags
        base, gguf_file = hub.split_gguf(flags.base_model)
        return ModelSpec(
            base,
            flags.lora_model,
            flags.tokenizer_path,
            _bits(flags.load_in_8bit, flags.load_in_4bit),
            flags.dtype,
            flags.gguf_file or gguf_file,
            flags.chat_template,
            flash_attention=flags.use_flash_attention_2 and self.hardware.kind == "cuda",
            trust_remote_code=flags.trust_remote_code,
            window=self.window,
            uses_ntk=flags.use_ntk,
            cache_8bit=flags.cache_8bit,
        )

    def _draft_spec(self, location: str) -> ModelSpec:
        flags, (base, gguf_file) = self.flags, hub.split_gguf(location)
        bits = _bits(flags.draft_model_load_in_8bit, flags.draft_model_load_in_4bit)
        inherited = "auto" if bits and flags.dtype == "int8" else flags.dtype
        return replace(
            self.target.spec,
            base=base,
            lora=flags.draft_lora_model,
            tokenizer=flags.draft_tokenizer_path,
            bits=bits,
            dtype=flags.draft_dtype or inherited,
            gguf_file=gguf_file,
            is_draft=True,
        )

    def _check_window(self, checkpoint: Checkpoint) -> None:
        if self.window and self.window.size > (reach := self.reach(checkpoint)):
            raise LabError(
                f"start_size and recent_size come to {self.window.size:,} tokens, and the context "
                f"of {checkpoint.spec.base} holds {reach:,}. Lower recent_size."
            )

    def reach(self, checkpoint: Checkpoint) -> int:
        """The most tokens that one token may attend to."""
        if rope := self.recipes[checkpoint].dynamic_rope:
            return int(rope.trained_length * rope.factor)
        stretch = MOST_AUTO_STRETCH if self.flags.alpha == "auto" else self.flags.alpha
        stretched = int(checkpoint.trained_length * stretch) if self.flags.use_ntk else 0
        return max(checkpoint.context_limit, stretched)

    def context_limit(self, checkpoint: Checkpoint) -> int:
        return UNLIMITED if self.window else self.reach(checkpoint)

    def defaults(self, request: Request) -> dict[str, Any]:
        return {
            "with_prompt": bool(self.target.prompter.is_for_chat or request.messages),
            "drafter": "model" if self.draft else "lookup",
            "draft_schedule": "cost" if request.verification == "coupled" else "heuristic",
        }

    def check(self, request: Request) -> None:
        make_plan(request, self)

    def variant(
        self, checkpoint: Checkpoint, prompt_length: int, length: int, lora_scale: float = 1.0
    ) -> Variant:
        """For a request whose prompt and answer come to `length` tokens."""
        if rope := self.recipes[checkpoint].dynamic_rope:  # transformers reads a prompt at once
            return Variant(lora_scale, rope.alpha(prompt_length), rope)
        if not self.flags.use_ntk:
            return Variant(lora_scale)
        if self.flags.alpha != "auto":
            return Variant(lora_scale, self.flags.alpha)
        seen = min(length, self.window.size if self.window else self.reach(checkpoint))
        return Variant(lora_scale, max(2 * seen / checkpoint.trained_length - 1, 1.0))

    def load(self) -> BuiltIn:
        return BuiltIn(self, *map(load_model, self.recipes.values()))
