"""What models that bitsandbytes or another library quantizes need, beyond transformers' loading."""

from typing import Any

import torch
from transformers import BitsAndBytesConfig, GgufConfig, PreTrainedModel

from models.loading.spec import ModelSpec

FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32)
CPU_KERNEL_OUTPUTS, CPU_KERNEL_INPUTS = 32, 64  # it takes only multiples of these


def quantization_config(spec: ModelSpec, dtype: torch.dtype) -> Any:
    """What `spec` asks of `from_pretrained`, if anything."""
    if spec.gguf_file:  # left packed, its weights would need code from the Hub
        return GgufConfig(dequantize=True)
    if not spec.bits:
        return None
    return BitsAndBytesConfig(
        load_in_8bit=spec.bits == 8,
        load_in_4bit=spec.bits == 4,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
    )


def convert_floats(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """In a checkpoint of bitsandbytes, transformers leaves all weights in their stored type."""
    in_float32 = model._keep_in_fp32_modules_strict or ()
    for name, weight in model.named_parameters():
        is_float = type(weight) is torch.nn.Parameter and weight.dtype in FLOAT_TYPES
        if (
            is_float
            and name.endswith(("weight", "bias"))
            and not any(p in name for p in in_float32)
        ):
            weight.data = weight.data.to(dtype)


def spare_narrow_layers(model: PreTrainedModel) -> None:
    """bitsandbytes' kernel for AVX-512 fails on a narrow layer, where its plain path works."""
    for layer in model.modules():
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            is_odd = (
                layer.out_features % CPU_KERNEL_OUTPUTS or layer.in_features % CPU_KERNEL_INPUTS
            )
            layer.support_avx512bf16_for_cpu = not is_odd
