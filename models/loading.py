"""Loads a checkpoint's weights, and picks the fastest runner that is exact for it."""

import contextlib
import copy
import os
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedModel

from decoding.protocol import Extension, LabError, Runner, Variant
from models import hub
from models.checkpoint import Checkpoint
from models.hardware import Hardware
from models.kernels.compiler import Target
from models.kernels.program import kernel_target
from models.kernels.selfcheck import matches_torch
from models.kv import KVLayout
from models.linear import Int8Linear, PackedLinear, Packer, replace_linears
from models.lora import attach_adapter, grow_embeddings
from models.runners import general, lean
from models.runners.plain import PlainRunner
from models.zero_gpu import is_zero_gpu

GB = 1e9


@dataclass(frozen=True)
class LoadedModel:
    runner: Runner
    dtype: str
    weight_bytes: int
    kv_token_bytes: int
    lora_is_scalable: bool


def bitsandbytes_config(bits: int, dtype: torch.dtype) -> BitsAndBytesConfig:
    return BitsAndBytesConfig(
        load_in_8bit=bits == 8,
        load_in_4bit=bits == 4,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
    )


class Loader:
    """Settles how a checkpoint will run, and refuses what cannot, before `load` reads a weight."""

    def __init__(self, checkpoint: Checkpoint, hardware: Hardware) -> None:
        self._checkpoint = checkpoint
        self._hardware = hardware
        spec, config = checkpoint.spec, checkpoint.config
        self._is_general = config.model_type in general.ARCHITECTURES and not (
            type(config).__module__.startswith("transformers_modules")  # remote code
        )
        self._is_quantized = bool(spec.bits or getattr(config, "quantization_config", None))
        self._kernels: Target | None = None
        is_packable = hardware.kind == "cpu" and self._is_general and not self._is_quantized
        if is_packable and KVLayout.of(config, torch.float32).head_dim % 4 == 0:  # attends in fours
            self._kernels = kernel_target()
        self.dtype = self._choose_dtype()
        if self._kernels and not matches_torch(self._kernels, self.dtype):
            self._kernels = None
            self.dtype = self._choose_dtype()
        fastest = torch.bfloat16 if self._kernels else hardware.fastest_float()
        self._float = fastest if self.dtype == torch.int8 else self.dtype
        self._check()
        self._check_cache()

    def _choose_dtype(self) -> torch.dtype:
        spec = self._checkpoint.spec
        if spec.dtype != "auto":
            dtype: torch.dtype = getattr(torch, spec.dtype)
            return dtype
        if self._kernels:
            return torch.int8 if spec.is_draft else torch.bfloat16
        return self._hardware.fastest_float()

    def _check(self) -> None:
        spec, architecture = self._checkpoint.spec, self._checkpoint.config.model_type
        if self.dtype == torch.int8 and (self._is_quantized or not self._is_general):
            kind = "an already quantized model" if self._is_quantized else f"a {architecture} model"
            raise LabError(f"dtype int8 is not available for {spec.base}, {kind}. Leave dtype out.")
        if spec.bits and getattr(self._checkpoint.config, "quantization_config", None):
            raise LabError(f"{spec.base} is already quantized. Leave load_in_{spec.bits}bit out.")
        if not spec.flash_attention:
            return
        if self._hardware.kind != "cuda":
            raise LabError(
                "use_flash_attention_2 needs a CUDA GPU, and none is in use. Leave it out."
            )
        if self._float == torch.float32:
            raise LabError("use_flash_attention_2 needs dtype bfloat16 or float16, not float32.")
        if not self._is_general:
            raise LabError(f"use_flash_attention_2 is not available for {architecture} models.")

    def _check_cache(self) -> None:
        spec, architecture = self._checkpoint.spec, self._checkpoint.config.model_type
        moving = [
            n for n, on in (("enable_streaming", spec.window), ("use_ntk", spec.uses_ntk)) if on
        ]
        if moving and not self._checkpoint.has_rope:
            kind = "learned positions" if self._is_general else "no rotary positions"
            raise LabError(
                f"{moving[0]} needs a RoPE model, whose positions are relative, and {spec.base} "
                f"has {kind}. Leave it out."
            )
        if (asked := moving + ["cache_8bit"] * spec.cache_8bit) and not self._is_general:
            raise LabError(
                f"{asked[0]} is not available for {spec.base}: a {architecture} model runs on "
                "transformers' own cache. Leave it out."
            )
        if spec.window and spec.flash_attention:
            raise LabError(
                "enable_streaming needs a mask, which use_flash_attention_2 cannot take."
            )

    def _layout(self) -> KVLayout:
        spec = self._checkpoint.spec
        storage = torch.int8 if spec.cache_8bit else self._float
        return KVLayout.of(self._checkpoint.config, storage, spec.window)

    @property
    def expected_bytes(self) -> int:
        checkpoint = self._checkpoint
        stated = getattr(checkpoint.config, "quantization_config", None) and 4  # at the least
        bits = checkpoint.spec.bits or stated or 8 * self.dtype.itemsize
        embeddings = checkpoint.embedding_parameters
        return (checkpoint.parameters - embeddings) * bits // 8 + embeddings * self._float.itemsize

    def load(self) -> LoadedModel:
        spec = self._checkpoint.spec
        with hub.reading(spec.base):
            model = self._read_weights()
            grow_embeddings(model, len(self._checkpoint.tokenizer))
        is_scalable = False
        if spec.lora:
            with hub.reading(f"the adapter {spec.lora}"):
                is_scalable = attach_adapter(model, spec.lora)
        with hub.reading(spec.base):
            runner = self._make_runner(model.eval().requires_grad_(False))
            if not is_zero_gpu():
                _warm_up(runner)
        dtype = str(self.dtype).removeprefix("torch.")
        return LoadedModel(runner, dtype, self.expected_bytes, self._kv_token_bytes(), is_scalable)

    def _kv_token_bytes(self) -> int:
        with contextlib.suppress(AttributeError):
            return self._layout().token_bytes
        return 0  # a model without attention keeps nothing for each token

    def _read_weights(self) -> PreTrainedModel:
        spec, hardware = self._checkpoint.spec, self._hardware
        config = copy.deepcopy(self._checkpoint.config)
        options: dict[str, Any] = {"dtype": self._float, "device_map": {"": hardware.device}}
        if self._kernels and self.dtype != torch.float32:
            # In the file's own type the weights are only mapped, and packing converts them.
            config.dtype, options["dtype"] = None, "auto"
        if len(hardware.gpus) > 1 and not spec.is_draft:
            options.update(device_map="auto", max_memory=hardware.free_gpu_bytes())
        if is_zero_gpu():  # its pretended GPU exists on this thread alone
            os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
        if spec.bits:
            options["quantization_config"] = bitsandbytes_config(spec.bits, self._float)
        model, report = AutoModelForCausalLM.from_pretrained(
            spec.base,
            config=config,
            trust_remote_code=spec.trust_remote_code,
            use_kernels=False,  # on a GPU, transformers would fetch code from the Hub
            output_loading_info=True,
            **options,
        )
        if missing := sorted(report["missing_keys"]):
            raise LabError(
                f"{spec.base} lacks {len(missing)} weights of a causal language model, such as "
                f"{missing[0]}. Choose a model that was trained to generate text."
            )
        loaded: PreTrainedModel = model
        return loaded

    def _make_runner(self, model: PreTrainedModel) -> Runner:
        vocab_size = model.config.get_text_config(decoder=True).vocab_size
        if not self._is_general:
            return PlainRunner(model, vocab_size)
        layout, spec = self._layout(), self._checkpoint.spec
        if self._kernels:
            packer = Packer(model, self.dtype, self._kernels)
            if lean.supports(model):
                return lean.LeanRunner(model, layout, packer)
            replace_linears(model, lambda layer: PackedLinear(layer, packer))
            _compute_in_float32(model)
        elif self.dtype == torch.int8:
            replace_linears(model, Int8Linear)
        return general.GeneralRunner(
            model, vocab_size, layout, self._kernels, spec.flash_attention, spec.uses_ntk
        )


def _compute_in_float32(model: PreTrainedModel) -> None:
    """All but the token embeddings, which are large: their rows convert as they are read."""
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_hook(lambda module, inputs, rows: rows.float())
    large = {id(weight) for weight in embeddings.parameters()}
    for weight in model.parameters():
        if id(weight) not in large:
            weight.data = weight.data.float()


def _warm_up(runner: Runner) -> None:
    """Compiles the kernels, and finds what cannot run now rather than in the first answer."""
    context = runner.open(2, Variant())
    runner.run([Extension(context, [0, 0], keep=1)])
    context.close()


def check_memory(needed: int, reclaimable: int, hardware: Hardware) -> None:
    free = hardware.free_bytes() + reclaimable
    if needed > free:
        raise LabError(
            f"The weights need about {needed / GB:.1f} GB of memory on {hardware.device}, and "
            f"{free / GB:.1f} GB is free. Choose a smaller model, dtype int8 or load_in_4bit."
        )
