"""How a checkpoint will run on this hardware, settled before any weight is read."""

import torch

from decoding.protocol import LabError
from models.checkpoint import Checkpoint
from models.hardware import Hardware
from models.kernels.compiler import Target
from models.kernels.program import kernel_target
from models.kernels.selfcheck import matches_torch
from models.kv import KVLayout
from models.runners import general


class Recipe:
    """Refuses what cannot run."""

    def __init__(self, checkpoint: Checkpoint, hardware: Hardware) -> None:
        self.checkpoint = checkpoint
        self.hardware = hardware
        spec, config = checkpoint.spec, checkpoint.config
        self.is_general = config.model_type in general.ARCHITECTURES and not (
            type(config).__module__.startswith("transformers_modules")  # remote code
        )
        self._is_quantized = bool(spec.bits or getattr(config, "quantization_config", None))
        self.kernels: Target | None = None
        is_packable = hardware.kind == "cpu" and self.is_general and not self._is_quantized
        if is_packable and KVLayout.of(config, torch.float32).head_dim % 4 == 0:  # attends in fours
            self.kernels = kernel_target()
        self.dtype = self._choose_dtype()
        if self.kernels and not matches_torch(self.kernels, self.dtype):
            self.kernels = None
            self.dtype = self._choose_dtype()
        fastest = torch.bfloat16 if self.kernels else hardware.fastest_float()
        self.float_dtype = fastest if self.dtype == torch.int8 else self.dtype
        self._check()
        self._check_cache()

    def _choose_dtype(self) -> torch.dtype:
        spec = self.checkpoint.spec
        if spec.dtype != "auto":
            dtype: torch.dtype = getattr(torch, spec.dtype)
            return dtype
        if self.kernels:
            return torch.int8 if spec.is_draft else torch.bfloat16
        return self.hardware.fastest_float()

    def _check(self) -> None:
        spec, architecture = self.checkpoint.spec, self.checkpoint.config.model_type
        if self.dtype == torch.int8 and (self._is_quantized or not self.is_general):
            kind = "an already quantized model" if self._is_quantized else f"a {architecture} model"
            raise LabError(f"dtype int8 is not available for {spec.base}, {kind}. Leave dtype out.")
        if spec.bits and getattr(self.checkpoint.config, "quantization_config", None):
            raise LabError(f"{spec.base} is already quantized. Leave load_in_{spec.bits}bit out.")
        if not spec.flash_attention:
            return
        if self.hardware.kind != "cuda":
            raise LabError(
                "use_flash_attention_2 needs a CUDA GPU, and none is in use. Leave it out."
            )
        if self.float_dtype == torch.float32:
            raise LabError("use_flash_attention_2 needs dtype bfloat16 or float16, not float32.")
        if not self.is_general:
            raise LabError(f"use_flash_attention_2 is not available for {architecture} models.")

    def _check_cache(self) -> None:
        spec, architecture = self.checkpoint.spec, self.checkpoint.config.model_type
        moving = [
            n for n, on in (("enable_streaming", spec.window), ("use_ntk", spec.uses_ntk)) if on
        ]
        if moving and not self.checkpoint.has_rope:
            kind = "learned positions" if self.is_general else "no rotary positions"
            raise LabError(
                f"{moving[0]} needs a RoPE model, whose positions are relative, and {spec.base} "
                f"has {kind}. Leave it out."
            )
        if (asked := moving + ["cache_8bit"] * spec.cache_8bit) and not self.is_general:
            raise LabError(
                f"{asked[0]} is not available for {spec.base}: a {architecture} model runs on "
                "transformers' own cache. Leave it out."
            )
        if spec.window and spec.flash_attention:
            raise LabError(
                "enable_streaming needs a mask, which use_flash_attention_2 cannot take."
            )

    def layout(self) -> KVLayout:
        spec = self.checkpoint.spec
        storage = torch.int8 if spec.cache_8bit else self.float_dtype
        return KVLayout.of(self.checkpoint.config, storage, spec.window)

    @property
    def weight_bytes(self) -> int:
        checkpoint = self.checkpoint
        stated = getattr(checkpoint.config, "quantization_config", None) and 4  # at the least
        bits = checkpoint.spec.bits or stated or 8 * self.dtype.itemsize
        embeddings = checkpoint.embedding_parameters
        return (
            checkpoint.parameters - embeddings
        ) * bits // 8 + embeddings * self.float_dtype.itemsize
