"""Weights in the layout that the matrix kernels read."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F

from models.cache.memory import map_bytes
from models.kernels import matmul
from models.kernels.compiler import Target
from models.kernels.program import Program

ALIGNMENT = 32  # rows are padded with zeros to the widest panel, so no kernel has a remainder loop
LONGEST_GROUP = 256  # int8 inputs that share a scale; past 512 an int32 sum could overflow
PACKING_ROWS = 256  # packed at a time, so that the temporary copies stay in the cache
REGION_BYTES = 256 << 20


def aligned(width: int) -> int:
    return -(-width // ALIGNMENT) * ALIGNMENT


def pad(values: torch.Tensor) -> torch.Tensor:
    """A float32 copy whose last dimension is aligned."""
    width = values.shape[-1]
    return F.pad(values.detach().float(), (0, aligned(width) - width)).contiguous()


def new_rows(rows: int, width: int) -> torch.Tensor:
    return torch.zeros(rows, aligned(width), dtype=torch.float32)


class Arena:
    """Memory for one model's weights, so that even small matrices lie in huge pages."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        if size > len(self._free):
            self._free = map_bytes(max(size, REGION_BYTES), huge_pages=True)
        taken, self._free = self._free[:size], self._free[size:]
        return taken.view(dtype).view(*shape)


class PackedMatrix:
    """Linear layers that share an input, fused and stored as `dtype`.

    Each of `weights` is [outputs, inputs]. Its outputs start at its entry of `offsets`.
    """

    def __init__(
        self,
        arena: Arena,
        dtype: torch.dtype,
        weights: Sequence[torch.Tensor],
        biases: Sequence[torch.Tensor | None] = (),
    ) -> None:
        self.dtype = dtype
        self._rounds_rows = dtype == torch.bfloat16 and arena.target.has_bfloat16_dot
        *self.offsets, self.width = accumulate((aligned(len(w)) for w in weights), initial=0)
        self._depth = depth = aligned(weights[0].shape[1])
        self._panel = panel = arena.target.panel
        step = matmul.PLANES * matmul.INT8_RUN
        self._group = max(n for n in range(step, LONGEST_GROUP + 1, step) if depth % n == 0)
        self._panels = self.width // panel
        shape = (matmul.PLANES, self._panels, depth * panel // matmul.PLANES)
        self._weights = arena.take(shape, dtype)
        if dtype == torch.int8:
            self._scales = arena.take((self._panels, depth // self._group, panel), torch.float32)
        for offset, weight in zip(self.offsets, weights, strict=True):
            for start in range(0, len(weight), PACKING_ROWS):
                self._pack(weight.detach()[start : start + PACKING_ROWS], offset + start)
        self._bias = new_rows(1, self.width)[0] if any(b is not None for b in biases) else None
        for offset, bias in zip(self.offsets, biases, strict=False):
            if self._bias is not None and bias is not None:
                self._bias[offset : offset + len(bias)] = bias.detach()

    def _pack(self, rows: torch.Tensor, first: int) -> None:
        padding = (0, self._depth - rows.shape[1], 0, aligned(len(rows)) - len(rows))
        rows = F.pad(rows, padding) if any(padding) else rows.contiguous()
        span = slice(first // self._panel, (first + len(rows)) // self._panel)
        destination, run = self._weights[:, span], matmul.FLOAT_RUN
        if self.dtype == torch.int8:
            groups = rows.float().unflatten(1, (-1, self._group))
            scales = groups.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
            self._scales[span] = scales.view(-1, self._panel, groups.shape[1]).transpose(1, 2)
            rows = (groups / scales).round_().to(torch.int8).view(torch.int16)  # pairs move as one
            destination, run = destination.view(torch.int16), matmul.INT8_RUN // 2
        elif self._rounds_rows:
            rows = rows.to(self.dtype).view(torch.int32)
            destination, run = destination.view(torch.int32), matmul.FLOAT_RUN // 2
        # [panel, column, turn, plane, input] to [plane, panel, turn, input, column]
        dealt = rows.view(destination.shape[1], self._panel, -1, matmul.PLANES, run)
        dealt = dealt.permute(3, 0, 2, 4, 1)
        destination.unflatten(2, dealt.shape[2:]).copy_(dealt)

    def multiply(
        self, program: Program, source: torch.Tensor, output: torch.Tensor, add: bool = False
    ) -> None:
        """Add the steps for `output = source @ weight.T + bias`, or `+=`, over aligned rows."""
        if not (rows := len(source)):
            return
        given = (source, source.stride(0))
        weights = (rows, self._depth, self._weights, self._weights[0].nbytes)
        result = (output, output.stride(0), self._bias, add)
        if self.dtype == torch.int8:
            whole = program.scratch("quantized rows", (rows, self._depth), torch.int16)
            scales = program.scratch("row scales", (rows,), torch.float32)
            program.add(matmul.quantize_rows, rows, *given, self._depth, whole, scales)
            groups = (self._group, self._scales)
            program.add(matmul.int8_matmul, self._panels, whole, scales, *weights, *groups, *result)
        elif self._rounds_rows:
            stride = self._depth + ALIGNMENT  # rows a power of two apart would share a cache set
            rounded = program.scratch("rounded rows", (rows, stride), self.dtype)
            program.add(matmul.round_rows, rows, *given, self._depth, rounded, stride)
            program.add(matmul.bfloat16_matmul, self._panels, rounded, stride, *weights, *result)
        else:
            arguments = (*given, *weights, *result)
            program.add(matmul.float_matmul, self._panels, *arguments, dtype=self.dtype)
