"""Attention for a pass that holds many contexts, by torch or by the CPU kernels."""

import contextlib
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

from models.kernels import attention as kernels
from models.kernels.compiler import Target
from models.kernels.program import Program
from models.kv import Batch, KVLayout

IMPLEMENTATION = "decoding_lab"
NO_WINDOW = 1 << 40


class PassAttention(Protocol):
    def __call__(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scaling: float,
        window: int,
    ) -> torch.Tensor:
        """Takes [1, head, row, head_dim], caches key and value, gives [1, row, head, head_dim]."""


def _attend_in_transformers(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    pass_attention: PassAttention,
    scaling: float,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    """Honours what the architectures of the general runner pass: none has `softcap` or `s_aux`."""
    layer: Any = module.layer_idx
    return pass_attention(layer, query, key, value, scaling, sliding_window or NO_WINDOW), None


AttentionInterface.register(IMPLEMENTATION, _attend_in_transformers)


class TorchAttention:
    def __init__(self, batch: Batch, insist_on_flash: bool) -> None:
        self._spans = list(batch.spans())
        self._insist_on_flash = insist_on_flash

    def __call__(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scaling: float,
        window: int,
    ) -> torch.Tensor:
        outputs = []
        flash = self._insist_on_flash
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if flash else contextlib.nullcontext():
            for slot, rows in self._spans:
                start = len(slot.tokens)
                end = start + rows.stop - rows.start
                cache = slot.layer(layer, key.device)
                cache[0, :, start:end], cache[1, :, start:end] = key[0, :, rows], value[0, :, rows]
                # The flash kernel takes no mask, so past a window its queries go one at a time.
                step = 1 if flash and end > window else end - start
                for first in range(0, end - start, step):
                    visible = cache[:, :, max(start + first + 1 - window, 0) : start + first + step]
                    queries = query[:, :, rows][:, :, first : first + step]
                    outputs.append(_attend(queries, visible, scaling, window))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)).transpose(1, 2)


def _attend(query: torch.Tensor, cache: torch.Tensor, scaling: float, window: int) -> torch.Tensor:
    """The queries are the last positions of `cache`."""
    count, length = query.shape[2], cache.shape[2]
    mask = None
    if length > window:
        mask = torch.ones(count, length, dtype=torch.bool, device=query.device)
        mask = mask.tril(length - count).triu(length - count - window + 1)
    elif count > 1:
        mask = causal_lower_right(count, length)
    is_grouped = query.shape[1] != cache.shape[1]
    return F.scaled_dot_product_attention(
        query, cache[:1], cache[1:], attn_mask=mask, scale=scaling, enable_gqa=is_grouped
    )


def add_attention(
    program: Program,
    layout: KVLayout,
    places: torch.Tensor,
    layer: int,
    parts: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    output: torch.Tensor,
    scaling: float,
    window: int,
) -> None:
    """Add the steps of one layer's attention. `parts` are its query, key and value rows."""
    query, key, value = parts
    rows, heads = len(query), query.shape[1] // layout.head_dim
    shape = {"head_dim": layout.head_dim, "dtype": layout.dtype}
    where = (places, layer, layout.heads)
    program.add(kernels.store, rows * layout.heads, key, value, key.stride(0), *where, **shape)
    program.add(
        kernels.attend, rows * heads, query, query.stride(0), output, output.stride(0), rows,
        *where, heads // layout.heads, window, torch.tensor(scaling, dtype=torch.float32), **shape,
    )  # fmt: skip


class KernelAttention:
    def __init__(self, batch: Batch, layout: KVLayout, target: Target) -> None:
        self._places = torch.from_numpy(batch.places())
        self._layout = layout
        self._target = target

    def __call__(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scaling: float,
        window: int,
    ) -> torch.Tensor:
        query, key, value = (
            part[0].transpose(0, 1).flatten(1).float().contiguous() for part in (query, key, value)
        )
        output, program = torch.empty_like(query), Program(self._target)
        parts = (query, key, value)
        add_attention(program, self._layout, self._places, layer, parts, output, scaling, window)
        program.run()
        return output.view(1, len(output), -1, self._layout.head_dim)
