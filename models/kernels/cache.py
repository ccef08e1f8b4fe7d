"""How the kernels lay keys and values out, and the kernel that stores them.

`places` has a row of int64 for each token: its slot's address and number of cells, its position,
and its cell. A slot is [layer, key or value, head], and then:

- values are [cell, head_dim]. In int8, each is followed by its float32 scale.
- keys are [tile, head_dim, cell in the tile], so that one vector holds a number of many keys and a
  score needs no sum across a vector. In int8, each tile is followed by its cells' scales.
"""

from dataclasses import dataclass

import torch

from models.cache.kv import cell_width
from models.kernels.compiler import Target
from models.kernels.floats import STORAGE, narrow
from models.kernels.language import F32, I8, I64, Array, Code, Value

PLACE_WIDTH = 4


class Place:
    """A row's entry in `places`."""

    def __init__(self, code: Code, places: Value, row: Value) -> None:
        entry = code.array(places, I64).at(row * PLACE_WIDTH)
        self.slot, self.cells, self.position, self.cell = map(entry.load, range(PLACE_WIDTH))


@dataclass(frozen=True)
class Head:
    """One head's keys and values in a slot."""

    keys: Array
    values: Array
    head_dim: int
    pitch: int  # elements for each cell

    @classmethod
    def at(
        cls, place: Place, layer: Value, index: Value, kv_heads: Value,
        head_dim: int, dtype: torch.dtype,
    ) -> "Head":  # fmt: skip
        pitch = cell_width(head_dim, dtype)
        slot = place.slot.code.array(place.slot, I8 if dtype == torch.int8 else STORAGE[dtype])
        keys = slot.at((layer * 2 * kv_heads + index) * place.cells * pitch)
        return cls(keys, keys.at(kv_heads * place.cells * pitch), head_dim, pitch)

    @property
    def has_scales(self) -> bool:
        return bool(self.keys.element == I8)

    def key_tile(self, first_cell: Value) -> Array:
        return self.keys.at(first_cell * self.pitch)

    def value(self, cell: Value) -> Array:
        return self.values.at(cell * self.pitch)

    def scales(self, stored: Array, cells: int) -> Array:
        """Those that follow a value, or a tile of keys."""
        return stored.at(cells * self.head_dim).view(F32)


def store(
    code: Code,
    keys: Value,
    values: Value,
    stride: Value,
    rows: Value,
    places: Value,
    layer: Value,
    kv_heads: Value,
    *,
    target: Target,
    head_dim: int,
    dtype: torch.dtype,
) -> None:
    """An item is one head of one row. Items that write to the same tile are neighbours."""
    for item in code.range(code.start, code.stop):
        index, row = item / rows, item % rows
        place = Place(code, places, row)
        head = Head.at(place, layer, index, kv_heads, head_dim, dtype)
        lane = place.cell % target.panel
        tile, cell = head.key_tile(place.cell - lane), head.value(place.cell)
        key = code.stack(tile.element, head_dim)
        for source, destination, scales in (
            (keys, key, head.scales(tile, target.panel).at(lane)),
            (values, cell, head.scales(cell, 1)),
        ):
            vector = code.array(source).load(row * stride + index * head_dim, head_dim)
            if head.has_scales:
                scale = vector.apply("fabs").largest().at_least(1e-30) / 127
                scales.store(0, scale)
                destination.store(0, (vector / scale).apply("rint").convert("fptosi", I8))
            else:
                destination.store(0, narrow(vector, tile.element))
        for dimension in code.range(0, head_dim):
            tile.store(dimension * target.panel + lane, key.load(dimension))
