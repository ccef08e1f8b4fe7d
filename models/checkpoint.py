"""What can be known about a model before its weights load."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from decoding.protocol import LabError
from models import hub
from models.positions import Window

CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
UNSTATED_CONTEXT = 1 << 20


@dataclass(frozen=True)
class ModelSpec:
    base: str
    lora: str | None = None
    tokenizer: str | None = None
    bits: Literal[4, 8] | None = None  # bitsandbytes
    dtype: str = "auto"
    is_draft: bool = False
    flash_attention: bool = False
    trust_remote_code: bool = False
    window: Window | None = None
    uses_ntk: bool = False
    cache_8bit: bool = False


class Checkpoint:
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        trust = {"trust_remote_code": spec.trust_remote_code}
        if Path(spec.base, "adapter_config.json").is_file():
            raise LabError(
                f"{spec.base} is an adapter. Give it as lora_model, with its base_model."
            )
        hub.fetch(spec.base, "config.json")
        with hub.reading(f"{spec.base} as a causal language model"):
            self.config: Any = AutoConfig.from_pretrained(spec.base, **trust)
            with torch.device("meta"):
                skeleton = AutoModelForCausalLM.from_config(self.config, **trust)
        self.parameters = sum(weight.numel() for weight in skeleton.parameters())
        self.embedding_parameters: int = skeleton.get_input_embeddings().weight.numel()
        text_config = self.config.get_text_config(decoder=True)
        self.has_rope = bool(getattr(text_config, "rope_parameters", None))
        if spec.lora:
            hub.fetch(spec.lora, "adapter_config.json")
        has_own = spec.lora and hub.has_file(spec.lora, "tokenizer_config.json")
        source = spec.tokenizer or (spec.lora if has_own else None) or spec.base
        if spec.tokenizer:
            hub.fetch(spec.tokenizer, "tokenizer_config.json")
        with hub.reading(f"the tokenizer of {source}"):
            self.tokenizer: Any = AutoTokenizer.from_pretrained(source, **trust)
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise LabError(
                f"{source} has no tokenizer files. Name a tokenizer with tokenizer_path."
            )
        self.vocab_size: int = max(
            skeleton.get_input_embeddings().num_embeddings, len(self.tokenizer)
        )
        self.end_tokens = self._end_tokens()
        self.context_limit = self._context_limit()

    def _end_tokens(self) -> frozenset[int]:
        named = [self.tokenizer.eos_token_id]
        if hub.has_file(self.spec.base, "generation_config.json"):
            with hub.reading(f"the generation_config.json of {self.spec.base}"):
                named.append(GenerationConfig.from_pretrained(self.spec.base).eos_token_id)
        else:
            named.append(getattr(self.config.get_text_config(decoder=True), "eos_token_id", None))
        groups = [ids if isinstance(ids, list) else [ids] for ids in named if ids is not None]
        return frozenset(token for group in groups for token in group)

    def _context_limit(self) -> int:
        config = self.config.get_text_config(decoder=True)
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this, transformers switches frequencies for every context of the pass at once.
            return int(rope["original_max_position_embeddings"])
        stated = (getattr(config, key, None) for key in CONTEXT_KEYS)
        return next((limit for limit in stated if limit and limit > 0), UNSTATED_CONTEXT)

    def check_drafts_for(self, target: "Checkpoint") -> None:
        """Head sizes and added tokens may differ, but an id must mean the same text."""
        ours, theirs = (
            {i: t for t, i in tokenizer.get_vocab().items() if i not in added}
            for tokenizer in (self.tokenizer, target.tokenizer)
            for added in [tokenizer.added_tokens_decoder]
        )
        for index in sorted(ours.keys() & theirs.keys()):
            if ours[index] != theirs[index]:
                raise LabError(
                    f"The draft {self.spec.base} has another tokenizer than {target.spec.base}: "
                    f"token {index} is {ours[index]!r} in one and {theirs[index]!r} in the other. "
                    "Choose a draft of the same family, or none, and speculate by lookup."
                )
