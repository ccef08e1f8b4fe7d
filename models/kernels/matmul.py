"""Matrix products over weights packed in panels, for a few rows at the speed of memory.

A panel holds `target.panel` output columns for every input, contiguously. Each weight is read from
memory once, and multiplied with a block of rows whose sums stay in registers.
"""

from collections.abc import Callable

import torch

from models.kernels.compiler import Target
from models.kernels.floats import STORAGE, join, load_split
from models.kernels.language import F32, I8, I16, I32, Array, Code, Value, Variable

NEAR_BYTES = 1536  # how far ahead of its use a weight is fetched
CACHE_LINE = 64
ROW_RANGE = 32767  # a row's largest value, as an int16

# Gives the sums of (panel, first row, row count), as one vector of `target.panel` for each row.
BlockProduct = Callable[[Value, Value, int, "Lookahead"], list[Value]]


class Lookahead:
    """Keeps memory busy during arithmetic.

    Only a panel's first block of rows reads it from memory. So each block also fetches its share of
    the next panel, which is then in the cache when its turn comes.
    """

    def __init__(self, next_share: Array, bytes_per_line: Value) -> None:
        self._next_share = next_share
        self._bytes_per_line = bytes_per_line
        self._offset = Variable(next_share.code.integer(0))

    def after_line(self, line: Array) -> None:
        Array(line.code, line.pointer, I8).prefetch(NEAR_BYTES)
        self._next_share.prefetch(self._offset.get(), locality=2)
        self._offset.add(self._bytes_per_line)


def _each_block(
    code: Code,
    target: Target,
    product: BlockProduct,
    *,
    weights: Value,
    panel_bytes: Value,
    rows: Value,
    bias: Value,
    output: Value,
    stride: Value,
    accumulate: Value,
) -> None:
    blocks = (rows + (target.block_rows - 1)) / target.block_rows
    for panel in code.range(code.start, code.stop):
        looks_ahead = blocks.compare(">", 1) & (panel + 1).compare("<", code.stop)
        pace = looks_ahead.choose((blocks + (CACHE_LINE - 1)) / blocks, 0)
        ahead = code.array(weights, I8).at(looks_ahead.choose(panel + 1, panel) * panel_bytes)
        column = panel * target.panel
        for block in code.range(0, blocks):
            first, end = rows * block / blocks, rows * (block + 1) / blocks
            share = ahead.at(looks_ahead.choose(panel_bytes * block / blocks, 0))
            sums = code.stack(F32, target.block_rows * target.panel)
            for count in range(1, target.block_rows + 1):
                with code.when((end - first).compare("==", count)):
                    for row, total in enumerate(
                        product(panel, first, count, Lookahead(share, pace))
                    ):
                        sums.store(row * target.panel, total)
            for index in code.range(first, end):
                result = Variable(sums.load((index - first) * target.panel, target.panel))
                destination = code.array(output).at(index * stride + column)
                with code.when(bias.compare("!=", 0)):
                    result.add(code.array(bias).load(column, target.panel))
                with code.when(accumulate.compare("!=", 0)):
                    result.add(destination.load(0, target.panel))
                destination.store(0, result.get())


def float_matmul(
    code: Code,
    source: Value,
    source_stride: Value,
    rows: Value,
    depth: Value,
    weights: Value,
    bias: Value,
    output: Value,
    stride: Value,
    accumulate: Value,
    *,
    target: Target,
    dtype: torch.dtype,
) -> None:
    """float32 rows times weights laid out [panel, depth, column]."""
    input_bytes = target.panel * dtype.itemsize

    def product(panel: Value, first: Value, count: int, lookahead: Lookahead) -> list[Value]:
        inputs = [code.array(source).at((first + row) * source_stride) for row in range(count)]
        packed = code.array(weights, STORAGE[dtype]).at(panel * depth * target.panel)
        zero = code.constant(0, F32, target.lanes)
        sums = [(Variable(zero), Variable(zero)) for _ in inputs]
        for position in code.range(0, depth, 2):
            line = packed.at(position * target.panel)
            for offset in range(0, 2 * input_bytes, CACHE_LINE):
                lookahead.after_line(line.at(offset // dtype.itemsize))
            for step in range(2):
                halves = load_split(line, step * target.panel, target.panel)
                for row, row_sums in zip(inputs, sums, strict=True):
                    value = row.at(position).load(step).broadcast(target.lanes)
                    for half, total in zip(halves, row_sums, strict=True):
                        total.add_product(half, value)
        return [join(low.get(), high.get(), packed.element) for low, high in sums]

    _each_block(
        code, target, product, weights=weights, panel_bytes=depth * input_bytes, rows=rows,
        bias=bias, output=output, stride=stride, accumulate=accumulate,
    )  # fmt: skip


def quantize_rows(
    code: Code,
    source: Value,
    stride: Value,
    depth: Value,
    output: Value,
    scales: Value,
    *,
    target: Target,
) -> None:
    """Rows as int16: 8 bits would not hold both a model's outlier features and the rest."""
    for row in code.range(code.start, code.stop):
        values = code.array(source).at(row * stride)
        peak = Variable(code.constant(1e-30, F32, target.lanes))
        for position in code.range(0, depth, target.lanes):
            peak.set(values.load(position, target.lanes).apply("fabs").at_least(peak.get()))
        scale = peak.get().largest() / ROW_RANGE
        code.array(scales).store(row, scale)
        inverse = scale.like(1) / scale
        for position in code.range(0, depth, target.lanes):
            rounded = (values.load(position, target.lanes) * inverse).apply("rint")
            code.array(output, I16).store(row * depth + position, rounded.convert("fptosi", I16))


def _pair_products(left: Value, right: Value) -> Value:
    """Sums of adjacent int16 products, in the form that LLVM makes one instruction (`pmaddwd`)."""
    products = left.convert("sext", I32) * right.convert("sext", I32)
    return products.pick(range(0, left.width, 2)) + products.pick(range(1, left.width, 2))


def int8_matmul(
    code: Code,
    source: Value,
    row_scales: Value,
    rows: Value,
    depth: Value,
    group: Value,
    weights: Value,
    weight_scales: Value,
    bias: Value,
    output: Value,
    stride: Value,
    accumulate: Value,
    *,
    target: Target,
) -> None:
    """int16 rows times int8 weights laid out [panel, depth / 2, column, 2].

    Each `group` of inputs has its own scale, and is short enough that int32 holds its sum.
    """
    panel_width, lanes = target.panel, target.lanes

    def product(panel: Value, first: Value, count: int, lookahead: Lookahead) -> list[Value]:
        inputs = [code.array(source, I16).at((first + row) * depth) for row in range(count)]
        packed = code.array(weights, I8).at(panel * depth * panel_width)
        scales = code.array(weight_scales).at(panel * (depth / group) * panel_width)
        totals = [Variable(code.constant(0, F32, panel_width)) for _ in inputs]
        for index in code.range(0, depth / group):
            zero = code.constant(0, I32, lanes)
            sums = [(Variable(zero), Variable(zero)) for _ in inputs]
            for position in code.range(index * group, (index + 1) * group, 4):
                line = packed.at(position * panel_width)
                for offset in range(0, 4 * panel_width, CACHE_LINE):
                    lookahead.after_line(line.at(offset))
                for step in (0, 2):
                    halves = [
                        line.load((step + half) * panel_width, 2 * lanes).convert("sext", I16)
                        for half in range(2)
                    ]
                    for row, row_sums in zip(inputs, sums, strict=True):
                        pair = Array(code, row.at(position + step).pointer, I32).load()
                        pairs = pair.broadcast(lanes).reinterpret(I16, 2 * lanes)
                        for half, total in zip(halves, row_sums, strict=True):
                            total.add(_pair_products(half, pairs))
            scale = scales.load(index * panel_width, panel_width)
            for total, (low, high) in zip(totals, sums, strict=True):
                total.add_product(join(low.get(), high.get(), I32).convert("sitofp", F32), scale)
        return [
            total.get() * code.array(row_scales).load(first + row)
            for row, total in enumerate(totals)
        ]

    _each_block(
        code, target, product, weights=weights, panel_bytes=depth * panel_width, rows=rows,
        bias=bias, output=output, stride=stride, accumulate=accumulate,
    )  # fmt: skip
