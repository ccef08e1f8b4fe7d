"""How much memory a model's weights will take."""

from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.accelerate import compute_module_sizes
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import get_hf_quantizer

from models.loading.checkpoint import Checkpoint
from models.loading.quantization import quantization_config

NF4_WEIGHTS_A_SCALE_BYTE = 16  # a float32 for each block of 64
INT8_WORKING_BYTES = 6  # torch multiplies by a layer in float32, and then in 16 bits


@dataclass(frozen=True)
class Footprint:
    """The bytes that a model's weights take."""

    resident: int  # bytes, once loaded
    peak: int  # and at the worst moment of loading
    read: int  # by each pass, which only looks a few embeddings up


def _embedding_bytes(model: PreTrainedModel) -> int:
    return int(model.get_input_embeddings().weight.nbytes)


def _as_loaded(model: PreTrainedModel, size: int) -> Footprint:
    is_tied = getattr(model.config, "tie_word_embeddings", False)
    return Footprint(size, size, size if is_tied else size - _embedding_bytes(model))


def quantized_footprint(checkpoint: Checkpoint, dtype: torch.dtype) -> Footprint:
    """transformers' quantizer knows which layers it leaves alone, as bitsandbytes does experts,
    and whether it must unpack the checkpoint on this machine, as it often must for MXFP4."""
    model, place = checkpoint.skeleton(dtype), {"": "cpu"}
    model.config.quantization_config = checkpoint.quantization
    asked = quantization_config(checkpoint.spec, dtype)
    quantizer, _, _ = get_hf_quantizer(model.config, asked, place, True, {})
    if quantizer:
        quantizer.preprocess_model(model=model, dtype=dtype, device_map=place)
    size = compute_module_sizes(model, quantizer)[0][""] + sum(
        module.weight.numel() // NF4_WEIGHTS_A_SCALE_BYTE
        for module in model.modules()
        if hasattr(module, "quant_state")
    )
    return _as_loaded(model, size)


def float_footprint(
    checkpoint: Checkpoint, dtype: torch.dtype, float_dtype: torch.dtype, has_kernels: bool
) -> Footprint:
    """Linear layers are stored as `dtype`, and all else as `float_dtype`."""
    model = checkpoint.skeleton(float_dtype)
    in_floats = sum(weight.nbytes for weight in model.parameters())
    if not has_kernels and dtype != torch.int8:
        return _as_loaded(model, in_floats)
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | Conv1D)]
    counts = [layer.weight.numel() for layer in layers]
    # A head that is tied to the embeddings gets a copy of its own.
    replaced = {layer.weight for layer in layers} - {model.get_input_embeddings().weight}
    resident = in_floats - sum(w.nbytes for w in replaced) + sum(counts) * dtype.itemsize
    read = resident - _embedding_bytes(model)
    if not has_kernels:  # the whole model is loaded in floats first
        working = max(counts) * INT8_WORKING_BYTES
        return Footprint(resident + working, max(in_floats, resident) + working, read)
    # The kernels pack from a mapped file, layer by layer. A GGUF file is unpacked whole.
    return Footprint(resident, max(resident, in_floats if checkpoint.spec.gguf_file else 0), read)
