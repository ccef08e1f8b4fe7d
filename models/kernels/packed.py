"""Weights in the layout that the matrix kernels read."""

import contextlib
import mmap
from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F

from models.kernels.compiler import Target
from models.kernels.matmul import float_matmul, int8_matmul, quantize_rows
from models.kernels.program import Program

ALIGNMENT = 32  # rows are padded with zeros to the widest panel, so no kernel has a remainder loop
LONGEST_GROUP = 256  # int8 inputs that share a scale; past 512 an int32 sum could overflow
PACKING_ROWS = 1024  # packed at a time, which bounds the temporary copies


def aligned(width: int) -> int:
    return -(-width // ALIGNMENT) * ALIGNMENT


def pad(values: torch.Tensor) -> torch.Tensor:
    """A float32 copy whose last dimension is aligned."""
    width = values.shape[-1]
    return F.pad(values.detach().float(), (0, aligned(width) - width)).contiguous()


def new_rows(rows: int, width: int) -> torch.Tensor:
    return torch.zeros(rows, aligned(width), dtype=torch.float32)


def _allocate(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Memory straight from the system: in huge pages if it has them, and returned when freed."""
    count = torch.Size(shape).numel()
    memory = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype, count=count).view(*shape)


class PackedMatrix:
    """Linear layers that share an input, fused and stored as `dtype`.

    Each of `weights` is [outputs, inputs]. Its outputs start at its entry of `offsets`.
    """

    def __init__(
        self,
        weights: Sequence[torch.Tensor],
        biases: Sequence[torch.Tensor | None],
        dtype: torch.dtype,
        target: Target,
    ) -> None:
        self.dtype = dtype
        *self.offsets, self.width = accumulate((aligned(len(w)) for w in weights), initial=0)
        self._depth = aligned(weights[0].shape[1])
        self._group = max(n for n in range(4, LONGEST_GROUP + 1, 4) if self._depth % n == 0)
        self._panel = target.panel
        panels = self.width // self._panel
        self._weights = _allocate((panels, self._depth * self._panel), dtype)
        groups = self._depth // self._group if dtype == torch.int8 else 0
        self._scales = torch.zeros(panels, groups, self._panel, dtype=torch.float32)
        for offset, weight in zip(self.offsets, weights, strict=True):
            for start in range(0, len(weight), PACKING_ROWS):
                self._pack(weight.detach()[start : start + PACKING_ROWS], offset + start)
        self._bias = new_rows(1, self.width)[0] if any(b is not None for b in biases) else None
        for offset, bias in zip(self.offsets, biases, strict=False):
            if self._bias is not None and bias is not None:
                self._bias[offset : offset + len(bias)] = bias.detach()

    def _pack(self, rows: torch.Tensor, first: int) -> None:
        padding = (0, self._depth - rows.shape[1], 0, aligned(len(rows)) - len(rows))
        rows = (F.pad(rows, padding) if any(padding) else rows).reshape(
            -1, self._panel, self._depth
        )
        span = slice(first // self._panel, first // self._panel + len(rows))
        destination = self._weights[span]
        if self.dtype == torch.int8:
            rows, self._scales[span] = self._quantize(rows)
            rows, destination = rows.view(torch.int16), destination.view(torch.int16)  # in pairs
        destination.view(len(rows), -1, self._panel).copy_(rows.transpose(1, 2))

    def _quantize(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        groups = rows.float().unflatten(-1, (-1, self._group))  # [panel, column, group, input]
        scales = groups.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
        whole = (groups / scales).round_().to(torch.int8).flatten(2)
        return whole, scales.squeeze(-1).transpose(1, 2)

    def multiply(
        self,
        program: Program,
        source: torch.Tensor,
        output: torch.Tensor,
        add: bool = False,
    ) -> None:
        """Add the steps for `output = source @ weight.T + bias`, or `+=`, over aligned rows."""
        rows, panels = len(source), len(self._weights)
        result = (self._bias, output, output.stride(0), add)
        if self.dtype != torch.int8:
            inputs = (source, source.stride(0), rows, self._depth, self._weights)
            program.add(float_matmul, panels, *inputs, *result, dtype=self.dtype)
            return
        whole = program.scratch("quantized rows", (rows, self._depth), torch.int16)
        scales = program.scratch("row scales", (rows,), torch.float32)
        program.add(quantize_rows, rows, source, source.stride(0), self._depth, whole, scales)
        weights = (self._depth, self._group, self._weights, self._scales)
        program.add(int8_matmul, panels, whole, scales, rows, *weights, *result)
