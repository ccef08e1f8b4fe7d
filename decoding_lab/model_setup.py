"""From model flags to loaded models, in two stages, so that mistakes show before weights load."""

from dataclasses import dataclass
from typing import Any, Literal

from decoding.decoder import Decoder
from decoding.protocol import LabError
from decoding_lab.model_settings import ModelSettings
from models.checkpoint import Checkpoint, ModelSpec
from models.hardware import Hardware
from models.loading import LoadedModel, Loader, check_memory
from models.quiet import silence_libraries

CACHE_SHARE_OF_FREE_MEMORY = 0.7


def _bits(eight: bool, four: bool) -> Literal[4, 8] | None:
    return 8 if eight else 4 if four else None


@dataclass(frozen=True)
class Loaded:
    target: LoadedModel
    draft: LoadedModel | None
    decoder: Decoder
    description: dict[str, Any]  # the model flags as resolved


class Setup:
    """Configurations and tokenizers, checked against each other and the hardware."""

    def __init__(self, flags: ModelSettings, reclaimable_bytes: int = 0) -> None:
        """`reclaimable_bytes` are held by a model that this one will replace."""
        silence_libraries()
        self.flags = flags
        gpus = tuple(dict.fromkeys(map(int, flags.gpus.split(",")))) if flags.gpus else None
        self.hardware = Hardware.choose(gpus, flags.only_cpu)
        self.target = Checkpoint(
            ModelSpec(
                flags.base_model,
                flags.lora_model,
                flags.tokenizer_path,
                _bits(flags.load_in_8bit, flags.load_in_4bit),
                flags.dtype,
                flash_attention=flags.use_flash_attention_2,
                trust_remote_code=flags.trust_remote_code,
            )
        )
        self.draft = Checkpoint(self._draft_spec(flags.draft)) if flags.draft else None
        if self.draft:
            self.draft.check_drafts_for(self.target)
        self._loaders = [Loader(c, self.hardware) for c in (self.target, self.draft) if c]
        self.weight_bytes = sum(loader.expected_bytes for loader in self._loaders)
        check_memory(self.weight_bytes, reclaimable_bytes, self.hardware)

    def _draft_spec(self, base: str) -> ModelSpec:
        flags = self.flags
        bits = _bits(flags.draft_model_load_in_8bit, flags.draft_model_load_in_4bit)
        inherited = "auto" if bits and flags.dtype == "int8" else flags.dtype
        return ModelSpec(
            base,
            flags.draft_lora_model,
            flags.draft_tokenizer_path,
            bits,
            flags.draft_dtype or inherited,
            is_draft=True,
            flash_attention=flags.use_flash_attention_2,
            trust_remote_code=flags.trust_remote_code,
        )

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
        most_needed = 2 * self.flags.max_batch_size * self.target.context_limit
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
        decoder = Decoder(target.runner, draft_runner, cache_size, self.flags.max_batch_size)
        return Loaded(target, draft, decoder, description)
