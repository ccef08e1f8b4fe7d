"""Attention by torch's own operators: for GPUs, and CPUs that the kernels do not know."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from models.cache.kv import SCALE_BYTES, KVLayout
from models.cache.positions import Window
from models.runners.batch import Batch


def _pack(vectors: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype != torch.int8:
        return vectors
    scales = vectors.float().abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    whole = (vectors / scales).round().to(torch.int8)
    return torch.cat([whole, scales.contiguous().view(torch.int8)], dim=-1)


def _unpack(stored: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if stored.dtype != torch.int8:
        return stored
    scales = stored[..., -SCALE_BYTES:].contiguous().view(torch.float32)
    return (stored[..., :-SCALE_BYTES] * scales).to(dtype)


def _attention(
    query: torch.Tensor, cache: torch.Tensor, mask: torch.Tensor | None, scaling: float
) -> torch.Tensor:
    is_grouped = query.shape[1] != cache.shape[1]
    return F.scaled_dot_product_attention(
        query, cache[:1], cache[1:], attn_mask=mask, scale=scaling, enable_gqa=is_grouped
    )


def _attend(
    query: torch.Tensor, cache: torch.Tensor, scaling: float, sliding_window: int
) -> torch.Tensor:
    """The queries are the last positions of `cache`, and each sees `sliding_window` of them."""
    count, length = query.shape[2], cache.shape[2]
    mask = None
    # On MPS, torch up to 2.12.1 lets `is_causal` see later tokens in 16 bits.
    if length > sliding_window or (count > 1 and query.device.type == "mps"):
        mask = torch.ones(count, length, dtype=torch.bool, device=query.device)
        mask = mask.tril(length - count).triu(length - count - sliding_window + 1)
    elif count > 1:
        mask = causal_lower_right(count, length)
    return _attention(query, _unpack(cache, query.dtype), mask, scaling)


def _visible(window: Window, start: int, end: int, sliding_window: int) -> np.ndarray:
    """[query, cell] for the queries from `start` to `end`."""
    queries, keys = np.arange(start, end)[:, None], window.held_positions(end)
    is_sink = keys < window.sinks
    distance = np.where(is_sink, np.minimum(queries, window.size - 1), queries) - keys
    farthest = np.where(is_sink, sliding_window, min(sliding_window, window.recent))
    visible: np.ndarray = (distance < farthest) & (keys <= queries)
    return visible


class TorchAttention:
    """`PassAttention` by torch's operators."""

    def __init__(self, batch: Batch, layout: KVLayout, insist_on_flash: bool) -> None:
        self._spans = list(batch.spans())
        self._layout = layout
        self._insist_on_flash = insist_on_flash
        self._rings: dict[tuple[int, int, torch.device], tuple[torch.Tensor, torch.Tensor]] = {}

    def __call__(
        self,
        layer: int,
        query: torch.Tensor,
        sink_query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scaling: float,
        sliding_window: int,
    ) -> torch.Tensor:
        outputs: list[torch.Tensor] = []
        fresh, window = _pack(torch.cat([key, value]), self._layout.dtype), self._layout.window
        flash = self._insist_on_flash
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if flash else contextlib.nullcontext():
            for slot, rows in self._spans:
                start, cache = len(slot.tokens), slot.layer(layer, key.device)
                end, queries = start + rows.stop - rows.start, query[:, :, rows]
                if window is None or end <= window.size:
                    cache[:, :, start:end] = fresh[:, :, rows]
                    outputs += self._attend_to_all(queries, cache, start, scaling, sliding_window)
                    continue
                cells, is_visible = self._ring(window, rows, start, sliding_window, key.device)
                cache[:, :, cells] = fresh[:, :, rows].to(cache.dtype)
                held = _unpack(cache[:, :, :end], query.dtype)
                # The mask also moves the sinks' scores to what their own query would give.
                sinks = held[:1, :, : window.sinks].repeat_interleave(
                    query.shape[1] // len(key[0]), 1
                )
                shift = (sink_query[:, :, rows] - queries) @ sinks.transpose(2, 3) * scaling
                mask = F.pad(shift, (0, held.shape[2] - window.sinks))
                outputs.append(
                    _attention(queries, held, mask.where(is_visible, -torch.inf), scaling)
                )
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)).transpose(1, 2)

    def _attend_to_all(
        self,
        queries: torch.Tensor,
        cache: torch.Tensor,
        start: int,
        scaling: float,
        sliding_window: int,
    ) -> Iterator[torch.Tensor]:
        count = queries.shape[2]
        # The flash kernel takes no mask, so past a sliding window its queries go one at a time.
        step = 1 if self._insist_on_flash and start + count > sliding_window else count
        for first in range(0, count, step):
            visible = cache[:, :, max(start + first + 1 - sliding_window, 0) : start + first + step]
            yield _attend(queries[:, :, first : first + step], visible, scaling, sliding_window)

    def _ring(
        self, window: Window, rows: slice, start: int, sliding_window: int, device: torch.device
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The cells that `rows` go in, and those that they see: the same in every like layer."""
        if (key := (rows.start, sliding_window, device)) not in self._rings:
            end = start + rows.stop - rows.start
            cells, visible = (
                window.cells(np.arange(start, end)),
                _visible(window, start, end, sliding_window),
            )
            self._rings[key] = (
                torch.from_numpy(cells).to(device),
                torch.from_numpy(visible).to(device),
            )
        return self._rings[key]
