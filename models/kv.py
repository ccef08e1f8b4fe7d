"""Where contexts keep their keys and values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
import torch
from transformers import PreTrainedConfig

from decoding.protocol import REWIND_TOKENS, Context, Extension, Logits, Runner, Variant
from models.positions import Window

SCALE_BYTES = 4  # after each vector of an 8-bit cache
PLACE_WIDTH = 4


def cell_width(head_dim: int, dtype: torch.dtype) -> int:
    return head_dim + SCALE_BYTES * (dtype == torch.int8)


@dataclass(frozen=True)
class KVLayout:
    layers: int
    heads: int
    head_dim: int
    dtype: torch.dtype
    window: Window | None = None

    @classmethod
    def of(
        cls, config: PreTrainedConfig, dtype: torch.dtype, window: Window | None = None
    ) -> "KVLayout":
        config = config.get_text_config(decoder=True)
        heads = config.num_attention_heads
        return cls(
            config.num_hidden_layers,
            getattr(config, "num_key_value_heads", None) or heads,
            getattr(config, "head_dim", None) or config.hidden_size // heads,
            dtype,
            window,
        )

    @property
    def token_bytes(self) -> int:
        return (
            2
            * self.layers
            * self.heads
            * cell_width(self.head_dim, self.dtype)
            * self.dtype.itemsize
        )


class Slot:
    """A context whose keys and values are contiguous, which a CPU attends to fastest.

    Its whole capacity is reserved at once, so it never moves. On a CPU, memory is only taken as
    positions are written.
    """

    def __init__(self, runner: Runner, layout: KVLayout, capacity: int, variant: Variant) -> None:
        self.runner = runner
        self.tokens: list[int] = []
        self.longest = capacity
        self.capacity = min(capacity, layout.window.capacity) if layout.window else capacity
        self.furthest = 0  # the longest that it has been
        self.variant = variant
        self._layout = layout
        self._layers: dict[int, torch.Tensor] = {}

    def _empty(self, layers: int, device: torch.device | str) -> torch.Tensor:
        width = cell_width(self._layout.head_dim, self._layout.dtype)
        shape = (layers, 2, self._layout.heads, self.capacity, width)
        return torch.empty(shape, dtype=self._layout.dtype, device=device)

    @cached_property
    def whole(self) -> torch.Tensor:
        """All layers in one block, for the CPU kernels."""
        return self._empty(self._layout.layers, "cpu")

    def layer(self, index: int, device: torch.device) -> torch.Tensor:
        """One layer on that layer's device, for torch: [key or value, head, position, head_dim]."""
        if index not in self._layers:
            self._layers[index] = self._empty(1, device)[0]
        return self._layers[index]

    def rewind(self, length: int) -> None:
        if not self.can_copy(length):
            length = self.furthest = 0
        del self.tokens[length:]

    def can_copy(self, length: int) -> bool:
        has_wrapped = self.furthest > self.capacity
        return not has_wrapped or self.furthest - length <= REWIND_TOKENS

    @torch.inference_mode()
    def copy(self, source: Context, length: int) -> None:
        other = cast(Slot, source)
        blocks = [(self.layer(n, block.device), block) for n, block in other._layers.items()]
        for ours, theirs in blocks or [(self.whole, other.whole)]:
            ours[..., :length, :] = theirs[..., :length, :]
        self.tokens = other.tokens[:length]
        self.furthest = other.furthest if other.furthest > other.capacity else length

    def close(self) -> None:
        self.tokens, self._layers = [], {}
        vars(self).pop("whole", None)


class Batch:
    """The extensions of one pass, laid end to end as rows."""

    def __init__(self, extensions: Sequence[Extension]) -> None:
        self._extensions = extensions
        self.slots = [cast(Slot, extension.context) for extension in extensions]
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.lora_scales: list[float] = []
        self.alphas: list[float] = []
        self.kept_rows: list[int] = []
        for slot, extension in zip(self.slots, extensions, strict=True):
            end = len(slot.tokens) + len(extension.tokens)
            if end > slot.longest:  # the kernels check no bounds
                raise IndexError(f"{end} tokens do not fit a context of {slot.longest}")
            slot.furthest = max(slot.furthest, end)
            self.tokens += extension.tokens
            self.positions += range(len(slot.tokens), end)
            self.lora_scales += [slot.variant.lora_scale] * len(extension.tokens)
            self.alphas += [slot.variant.ntk_alpha] * len(extension.tokens)
            self.kept_rows += range(len(self.tokens) - extension.keep, len(self.tokens))

    def spans(self) -> Iterator[tuple[Slot, slice]]:
        """Each context, and its rows."""
        start = 0
        for slot, extension in zip(self.slots, self._extensions, strict=True):
            yield slot, slice(start, start + len(extension.tokens))
            start += len(extension.tokens)

    def places(self, window: Window | None) -> np.ndarray:
        """Where each row's keys and values go, in the form that the CPU kernels take."""
        table = np.empty((len(self.tokens), PLACE_WIDTH), dtype=np.int64)
        for slot, rows in self.spans():
            table[rows, :2] = slot.whole.data_ptr(), slot.capacity
        table[:, 2] = self.positions
        table[:, 3] = window.cells(table[:, 2]) if window else self.positions
        return table

    def commit(self, logits: Logits) -> list[Logits]:
        """The pass succeeded: the contexts take their tokens, and the extensions their logits."""
        results, start = [], 0
        for extension in self._extensions:
            extension.context.tokens += extension.tokens
            results.append(logits[start : start + extension.keep])
            start += extension.keep
        return results
