"""Causal attention for the rows of a pass, each over its own context's keys and values.

`places` has a row of int64 for each token: its slot's address and capacity, and its position.
A slot is laid out [layer, key or value, head, position, head_dim].
"""

import math

import torch

from models.kernels.compiler import Target
from models.kernels.floats import STORAGE, exp, join, load_split, narrow, split
from models.kernels.language import F32, I64, Array, Code, Value, Variable

PLACE_WIDTH = 3
BLOCK = 64  # keys scored between two updates of the running softmax
KEYS_AHEAD = 12  # how far ahead of their use keys and values are fetched


def _locate(
    code: Code, places: Value, row: Value, layer: Value, head: Value, kv_heads: Value,
    head_dim: int, dtype: torch.dtype,
) -> tuple[Array, Array, Value]:  # fmt: skip
    """One head's keys and values in the row's slot, and the row's position."""
    place = code.array(places, I64).at(row * PLACE_WIDTH)
    head_size = place.load(1) * head_dim
    keys = code.array(place.load(0), STORAGE[dtype]).at((layer * 2 * kv_heads + head) * head_size)
    return keys, keys.at(kv_heads * head_size), place.load(2)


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
        row, head = item / kv_heads, item % kv_heads
        *caches, position = _locate(code, places, row, layer, head, kv_heads, head_dim, dtype)
        for cache, source in zip(caches, (keys, values), strict=True):
            vector = code.array(source).load(row * stride + head * head_dim, head_dim)
            cache.store(position * head_dim, narrow(vector, cache.element))


def attend(
    code: Code,
    queries: Value,
    query_stride: Value,
    output: Value,
    output_stride: Value,
    rows: Value,
    places: Value,
    layer: Value,
    kv_heads: Value,
    group: Value,
    window: Value,
    scaling: Value,
    *,
    target: Target,
    head_dim: int,
    dtype: torch.dtype,
) -> None:
    """An item is one head of one row. Items that read the same keys are neighbours."""
    width = math.gcd(head_dim, target.panel)
    offsets = range(0, head_dim, width)
    zero = code.constant(0, F32, width // 2)
    scores = code.stack(F32, BLOCK)
    for item in code.range(code.start, code.stop):
        head, row = item / rows, item % rows
        keys, values, position = _locate(
            code, places, row, layer, head / group, kv_heads, head_dim, dtype
        )
        source = code.array(queries).at(row * query_stride + head * head_dim)
        scale = code.array(scaling).load()
        query = [split(source.load(offset, width) * scale, keys.element) for offset in offsets]
        mixed = [(Variable(zero), Variable(zero)) for _ in offsets]
        peak, mass = Variable(code.constant(-3e38, F32)), Variable(code.constant(0, F32))

        for start in code.range((position + 1 - window).at_least(0), position + 1, BLOCK):
            count = (position + 1 - start).at_most(BLOCK)
            scores.store(0, code.constant(-math.inf, F32, BLOCK))
            for index in code.range(0, count):
                key, value = (cache.at((start + index) * head_dim) for cache in (keys, values))
                for line in range(0, head_dim, 64 // dtype.itemsize):
                    key.prefetch(KEYS_AHEAD * head_dim + line)
                    value.prefetch(line)
                even, odd = zero, zero
                for offset, (query_even, query_odd) in zip(offsets, query, strict=True):
                    key_even, key_odd = load_split(key, offset, width)
                    even = key_even.apply("fma", query_even, even)
                    odd = key_odd.apply("fma", query_odd, odd)
                scores.store(index, (even + odd).total())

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
                value, weight = values.at((start + index) * head_dim), scores.load(index)
                for offset, pair in zip(offsets, mixed, strict=True):
                    for total, half in zip(pair, load_split(value, offset, width), strict=True):
                        total.add_product(half, weight)

        destination = code.array(output).at(row * output_stride + head * head_dim)
        for offset, (low, high) in zip(offsets, mixed, strict=True):
            destination.store(offset, join(low.get(), high.get(), keys.element) / mass.get())
