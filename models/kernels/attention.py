"""Causal attention for the rows of a pass, each over its own context's keys and values.

`places` has a row of int64 for each token: its slot's address and capacity, its position, and its
cell. A slot is laid out [layer, key or value, head, cell, head_dim]. In int8, each vector is
followed by its float32 scale.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from models.kernels.compiler import Target
from models.kernels.floats import STORAGE, exp, join, load_split, narrow, split
from models.kernels.language import F32, I8, I64, Array, Code, Value, Variable
from models.kv import PLACE_WIDTH, cell_width
from models.positions import Window

BLOCK = 64  # keys scored between two updates of the running softmax
KEYS_AHEAD = 12  # how far ahead of their use keys and values are fetched


@dataclass(frozen=True)
class Head:
    """One head's keys and values in a row's slot."""

    keys: Array
    values: Array
    position: Value
    cell: Value


def _locate(
    code: Code, places: Value, row: Value, layer: Value, head: Value, kv_heads: Value,
    head_dim: int, dtype: torch.dtype,
) -> Head:  # fmt: skip
    place = code.array(places, I64).at(row * PLACE_WIDTH)
    head_size = place.load(1) * cell_width(head_dim, dtype)
    slot = code.array(place.load(0), I8 if dtype == torch.int8 else STORAGE[dtype])
    keys = slot.at((layer * 2 * kv_heads + head) * head_size)
    return Head(keys, keys.at(kv_heads * head_size), place.load(2), place.load(3))


def _scale_of(cell: Array, head_dim: int) -> Array:
    return Array(cell.code, cell.at(head_dim).pointer, F32)


def store(
    code: Code,
    keys: Value,
    values: Value,
    stride: Value,
    places: Value,
    layer: Value,
    kv_heads: Value,
    *,
    target: Target,
    head_dim: int,
    dtype: torch.dtype,
) -> None:
    """Write each row's keys and values into its slot."""
    for item in code.range(code.start, code.stop):
        row, index = item / kv_heads, item % kv_heads
        head = _locate(code, places, row, layer, index, kv_heads, head_dim, dtype)
        for cache, source in ((head.keys, keys), (head.values, values)):
            vector = code.array(source).load(row * stride + index * head_dim, head_dim)
            cell = cache.at(head.cell * cell_width(head_dim, dtype))
            if dtype == torch.int8:
                scale = vector.apply("fabs").largest().at_least(1e-30) / 127
                _scale_of(cell, head_dim).store(0, scale)
                cell.store(0, (vector / scale).apply("rint").convert("fptosi", I8))
            else:
                cell.store(0, narrow(vector, cache.element))


def _spans(head: Head, reach: Value, window: Window | None) -> Iterator[tuple[bool, Value, Value]]:
    """The runs of cells that a row sees: (whether they are sinks, first, end)."""
    length = head.position + 1
    if window is None:
        yield False, (length - reach).at_least(0), length
        return
    yield True, (length.at_most(window.size) - reach).at_least(0), length.at_most(window.sinks)
    count = (length - window.sinks).at_most(reach.at_most(window.recent)).at_least(0)
    first = head.cell + 1 - count
    # Where the run began before the ring's start, its older part lies at the ring's end.
    yield False, first + window.ring, count.compare(">", 0).choose(first.like(window.capacity), 0)
    yield False, first.at_least(window.sinks), head.cell + 1


def attend(
    code: Code,
    queries: Value,
    sink_queries: Value,
    query_stride: Value,
    output: Value,
    output_stride: Value,
    rows: Value,
    places: Value,
    layer: Value,
    kv_heads: Value,
    group: Value,
    reach: Value,
    scaling: Value,
    *,
    target: Target,
    head_dim: int,
    dtype: torch.dtype,
    window: Window | None,
) -> None:
    """An item is one head of one row. Items that read the same keys are neighbours."""
    width, pitch = math.gcd(head_dim, target.panel), cell_width(head_dim, dtype)
    offsets = range(0, head_dim, width)
    zero = code.constant(0, F32, width // 2)
    scores = code.stack(F32, BLOCK)

    def scaled(number: Value, cell: Array) -> Value:
        return number * _scale_of(cell, head_dim).load() if dtype == torch.int8 else number

    def score(query: list[tuple[Value, Value]], head: Head, start: Value, count: Value) -> None:
        scores.store(0, code.constant(-math.inf, F32, BLOCK))
        for index in code.range(0, count):
            key, value = (cache.at((start + index) * pitch) for cache in (head.keys, head.values))
            for line in range(0, head_dim, 64 // dtype.itemsize):
                key.prefetch(KEYS_AHEAD * pitch + line)
                value.prefetch(line)
            even, odd = zero, zero
            for offset, (query_even, query_odd) in zip(offsets, query, strict=True):
                key_even, key_odd = load_split(key, offset, width)
                even = key_even.apply("fma", query_even, even)
                odd = key_odd.apply("fma", query_odd, odd)
            scores.store(index, scaled((even + odd).total(), key))

    for item in code.range(code.start, code.stop):
        number, row = item / rows, item % rows
        head = _locate(code, places, row, layer, number / group, kv_heads, head_dim, dtype)
        storage, scale = head.keys.element, code.array(scaling).load()
        mixed = [(Variable(zero), Variable(zero)) for _ in offsets]
        peak, mass = Variable(code.constant(-3e38, F32)), Variable(code.constant(0, F32))

        for are_sinks, first, end in _spans(head, reach, window):
            source = code.array(sink_queries if are_sinks else queries)
            source = source.at(row * query_stride + number * head_dim)
            query = [split(source.load(offset, width) * scale, storage) for offset in offsets]
            for start in code.range(first, end, BLOCK):
                count = (end - start).at_most(BLOCK)
                score(query, head, start, count)
                new_peak = scores.load(0, BLOCK).largest().at_least(peak.get())
                fade = exp(peak.get() - new_peak)
                peak.set(new_peak)
                mass.set(mass.get() * fade)
                for index in code.range(0, count, target.panel):
                    weights = exp(scores.load(index, target.panel) - new_peak)
                    scores.store(index, weights)
                    mass.add(weights.total())
                for total in (half for pair in mixed for half in pair):
                    total.set(total.get() * fade)
                for index in code.range(0, count):
                    value = head.values.at((start + index) * pitch)
                    weight = scaled(scores.load(index), value)
                    for offset, pair in zip(offsets, mixed, strict=True):
                        for total, half in zip(pair, load_split(value, offset, width), strict=True):
                            total.add_product(half, weight)

        destination = code.array(output).at(row * output_stride + number * head_dim)
        for offset, (low, high) in zip(offsets, mixed, strict=True):
            destination.store(offset, join(low.get(), high.get(), storage) / mass.get())
