"""Where contexts keep their keys and values."""

import math
from dataclasses import dataclass
from typing import cast

import torch
from transformers import PreTrainedConfig

from decoding.protocol import REWIND_TOKENS, Context, ContextOptions, Runner
from models.cache.memory import map_bytes
from models.cache.positions import Window

SCALE_BYTES = 4  # for each vector of an 8-bit cache
KEY_BLOCK = 64  # cells that the CPU kernels read, and so copy, as one
MOST_EXTRA_CELLS = 4096  # a system refuses to map more than it has, even unwritten


def _whole_blocks(cells: int) -> int:
    return -(-cells // KEY_BLOCK) * KEY_BLOCK


def cell_width(head_dim: int, dtype: torch.dtype) -> int:
    return head_dim + SCALE_BYTES * (dtype == torch.int8)


@dataclass(frozen=True)
class KVLayout:
    """The shape and type of a model's KV cache."""

    layers: int
    heads: int
    head_dim: int
    dtype: torch.dtype
    window: Window | None = None

    @classmethod
    def of(
        cls, config: PreTrainedConfig, dtype: torch.dtype, window: Window | None = None
    ) -> "KVLayout":
        """Where layers differ, as in Gemma 4, each is given the room of the largest."""
        layers = list(config.get_text_config(decoder=True).per_layer_config)
        shapes = [
            (
                getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads,
                getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads,
            )
            for layer in layers
        ]
        heads, head_dim = max(shapes, key=math.prod)
        return cls(len(layers), heads, head_dim, dtype, window)

    def shape(self, cells: int) -> tuple[int, ...]:
        """Of one layer: [key or value, head, cell, head_dim]."""
        return (2, self.heads, cells, cell_width(self.head_dim, self.dtype))

    @property
    def token_bytes(self) -> int:
        return self.layers * math.prod(self.shape(1)) * self.dtype.itemsize


class Slot:
    """A context whose keys and values are contiguous, which a CPU attends to fastest.

    Its capacity is reserved at once. On a CPU, memory is only taken as positions are written.
    """

    def __init__(
        self, runner: Runner, layout: KVLayout, capacity: int, options: ContextOptions
    ) -> None:
        self.runner = runner
        self.tokens: list[int] = []
        self.longest = capacity
        self.capacity = min(capacity, layout.window.capacity) if layout.window else capacity
        self.furthest = 0  # the longest that it has been
        self.options = options
        self._layout = layout
        self._layers: dict[int, torch.Tensor] = {}
        self._whole: torch.Tensor | None = None

    def whole(self) -> torch.Tensor:
        """All layers in one block, for the CPU kernels."""
        if self._whole is None:
            layout, window = self._layout, self._layout.window
            # Unwritten cells cost nothing, and let the next turn of a chat go on in this memory.
            roomy = self.capacity + min(self.capacity, MOST_EXTRA_CELLS)
            cells = _whole_blocks(min(roomy, window.capacity) if window else roomy)
            memory = map_bytes(cells * layout.token_bytes, huge_pages=False)
            self._whole = memory.view(layout.dtype).view(layout.layers, *layout.shape(cells))
        return self._whole

    def layer(self, index: int, device: torch.device) -> torch.Tensor:
        """One layer on that layer's device, for torch."""
        if index not in self._layers:
            shape = self._layout.shape(self.capacity)
            self._layers[index] = torch.empty(shape, dtype=self._layout.dtype, device=device)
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
        for index, theirs in other._layers.items():
            self.layer(index, theirs.device)[:, :, :length] = theirs[:, :, :length]
        if other._whole is not None:
            cells = _whole_blocks(length)
            self.whole()[..., :cells, :] = other._whole[..., :cells, :]
        self._continue(other, length)

    def take(self, source: Context, length: int) -> None:
        other = cast(Slot, source)
        if other._whole is None or other._whole.shape[3] < self.capacity:
            return self.copy(source, length)
        self._whole = other._whole
        self._continue(other, length)
        other.close()

    def _continue(self, other: "Slot", length: int) -> None:
        self.tokens = other.tokens[:length]
        self.furthest = other.furthest if other.furthest > other.capacity else length

    def close(self) -> None:
        self.tokens, self._layers, self._whole, self.furthest = [], {}, None, 0
