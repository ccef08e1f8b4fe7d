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
from models.kernels.packed import Arena, PackedMatrix, new_rows
from models.kernels.program import Program
from models.runners.lora import is_plain_lora

Dense: TypeAlias = nn.Linear | Conv1D
NARROW_ROWS = 6  # up to here a product is about as quick as preparing it, so that is done once


def weight_of(layer: Dense) -> torch.Tensor:
    """[outputs, inputs]; GPT-2's layers store it the other way round."""
    weight: torch.Tensor = layer.weight
    return weight.T if isinstance(layer, Conv1D) else weight


def _memory_of(tensor: torch.Tensor) -> range:
    if tensor.is_contiguous():
        return range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
    storage = tensor.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def _give_back(memory: range) -> None:
    """Weights are mapped from their file, and would stay resident until the last is freed."""
    if sys.platform == "linux":
        start = -(-memory.start // mmap.PAGESIZE) * mmap.PAGESIZE
        length = max(memory.stop - start, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        span = (ctypes.c_void_p(start), ctypes.c_size_t(length))
        ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)


def _identity(tensor: torch.Tensor | None) -> object:
    return tensor is not None and (tensor.data_ptr(), tensor.shape, tensor.stride())


class Packer:
    """Packs a model's layers, and frees each original once nothing else reads its memory."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, target: Target) -> None:
        self.dtype = dtype
        self.target = target
        self.arena = Arena(target)
        self._matrices: dict[object, PackedMatrix] = {}  # layers that share weights share these
        self._in_use = {
            (module, name): _memory_of(tensor)
            for module in model.modules()
            for name, tensor in (module._parameters | module._buffers).items()
            if tensor is not None
        }

    def pack(self, layers: Sequence[Dense]) -> PackedMatrix:
        weights, biases = [weight_of(layer) for layer in layers], [layer.bias for layer in layers]
        if (key := tuple(map(_identity, weights + biases))) not in self._matrices:
            self._matrices[key] = PackedMatrix(self.arena, self.dtype, weights, biases)
        for layer in layers:
            own = self._in_use.pop((layer, "weight"))
            if not any(own.start < m.stop and m.start < own.stop for m in self._in_use.values()):
                _give_back(own)
            del layer.weight
        return self._matrices[key]


class PackedLinear(nn.Module):
    """A linear layer whose product the CPU kernels compute."""

    def __init__(self, layer: Dense, packer: Packer) -> None:
        super().__init__()
        self._outputs = len(weight_of(layer))
        self._matrix = packer.pack([layer])
        self._target = packer.target
        self._prepared: dict[torch.Size, tuple[torch.Tensor, Program, torch.Tensor]] = {}

    def _prepare(self, shape: torch.Size) -> tuple[torch.Tensor, Program, torch.Tensor]:
        """Where the input goes, the program, and where it leaves the output."""
        count, program = shape[:-1].numel(), Program(self._target)
        rows, output = new_rows(count, shape[-1]), new_rows(count, self._outputs)
        self._matrix.multiply(program, rows, output)
        rows, output = (torch.unflatten(part, 0, shape[:-1]) for part in (rows, output))
        prepared = rows[..., : shape[-1]], program, output[..., : self._outputs]
        if count <= NARROW_ROWS:
            self._prepared[shape] = prepared
        return prepared

    def forward(self, source: torch.Tensor) -> torch.Tensor:
        rows, program, output = self._prepared.get(source.shape) or self._prepare(source.shape)
        rows.copy_(source)
        program.run()
        return output.clone(memory_format=torch.contiguous_format)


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
