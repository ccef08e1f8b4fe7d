"""Replacements for a transformers model's linear layers."""

import ctypes
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
import torch.nn.functional as F
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from models.kernels.compiler import Target
from models.kernels.packed import Arena, PackedMatrix, new_rows, pad
from models.kernels.program import Program
from models.lora import is_plain_lora

Dense: TypeAlias = nn.Linear | Conv1D


def weight_of(layer: Dense) -> torch.Tensor:
    """[outputs, inputs]; GPT-2's layers store it the other way round."""
    weight: torch.Tensor = layer.weight
    return weight.T if isinstance(layer, Conv1D) else weight


def _drop_weight(layer: Dense) -> None:
    """Weights are mapped from their file, and would stay resident until the last is freed."""
    if sys.platform == "linux":
        start = -(-layer.weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        length = (layer.weight.data_ptr() + layer.weight.nbytes - start) // mmap.PAGESIZE
        span = (ctypes.c_void_p(start), ctypes.c_size_t(max(length, 0) * mmap.PAGESIZE))
        ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)
    del layer.weight


class Packer:
    """Packs a model's layers, and frees each original as it goes."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, target: Target) -> None:
        self.dtype = dtype
        self.target = target
        self.arena = Arena(target)
        self._embeddings = {
            weight.data_ptr() for weight in model.get_input_embeddings().parameters()
        }

    def pack(self, layers: Sequence[Dense]) -> PackedMatrix:
        weights, biases = [weight_of(layer) for layer in layers], [layer.bias for layer in layers]
        matrix = PackedMatrix(self.arena, self.dtype, weights, biases)
        for layer in layers:
            if layer.weight.data_ptr() not in self._embeddings:
                _drop_weight(layer)
        return matrix


class PackedLinear(nn.Module):
    def __init__(self, layer: Dense, packer: Packer) -> None:
        super().__init__()
        self._outputs = len(weight_of(layer))
        self._matrix = packer.pack([layer])
        self._target = packer.target

    def forward(self, source: torch.Tensor) -> torch.Tensor:
        rows = pad(source.flatten(0, -2))
        output, program = new_rows(len(rows), self._outputs), Program(self._target)
        self._matrix.multiply(program, rows, output)
        program.run()
        return torch.unflatten(output[:, : self._outputs].contiguous(), 0, source.shape[:-1])


class Int8Linear(nn.Module):
    """int8 weights where the kernels do not run. It saves memory, not time."""

    def __init__(self, layer: Dense) -> None:
        super().__init__()
        weight = weight_of(layer).detach()
        scale = (weight.abs().amax(dim=1, keepdim=True).float() / 127).clamp_min(1e-30)
        self.whole = nn.Buffer((weight / scale).round().to(torch.int8))
        self.scale = nn.Buffer(scale)
        self.bias = layer.bias

    def forward(self, source: torch.Tensor) -> torch.Tensor:
        return F.linear(source, (self.whole * self.scale).to(source.dtype), self.bias)


def replace_linears(module: nn.Module, replace: Callable[[Dense], nn.Module]) -> None:
    """Leaves an adapter's own layers, and any layer whose weight an adapter reads."""
    for name, child in module.named_children():
        if isinstance(module, BaseTunerLayer) and not (
            is_plain_lora(module) and name == "base_layer"
        ):
            continue
        if type(child) in (nn.Linear, Conv1D):
            setattr(module, name, replace(child))
        else:
            replace_linears(child, replace)
