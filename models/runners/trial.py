"""Tries a model that we do not know: is it causal, and which of its caches tells the truth?"""

import contextlib

import numpy as np
from transformers import PreTrainedModel

from decoding.protocol import ContextOptions, Extension, LabError, Logits
from models.runners.caching import OLD_KEYWORD, Caching, ways_to_cache
from models.runners.lora import RowScales
from models.runners.plain import PlainRunner

HALF = 5  # of the tokens in a trial text
# Errors that count as rounding, as shares of what another beginning does to the logits.
FLOAT32_SHARE, ROUNDED_SHARE = 0.01, 0.3


def _gap(ours: Logits, theirs: Logits) -> float:
    return float(np.abs(np.nan_to_num(ours, neginf=0) - np.nan_to_num(theirs, neginf=0)).mean())


def _read(runner: PlainRunner, tokens: list[int]) -> Logits:
    return runner.run([Extension(runner.open(len(tokens), ContextOptions()), tokens, len(tokens))])[
        0
    ]


def _read_in_pieces(runner: PlainRunner, start: list[int], end: list[int]) -> Logits:
    """The logits of `end`, after all that the engine asks of a cache."""
    first, second = (runner.open(4 * HALF, ContextOptions()) for _ in range(2))
    runner.run([Extension(first, start, 0)])
    if first.cache is None:
        raise LookupError("the model gave no cache back")
    if runner.caching.crop:
        runner.run([Extension(first, start[:2], 0)])
        second.copy(first, len(start))
        first = second
    _read(runner, end)  # a model that keeps state in its layers would now mix two texts up
    pieces = (end[:1], end[1:])
    return np.concatenate([runner.run([Extension(first, p, len(p))])[0] for p in pieces])


def plain_runner(
    model: PreTrainedModel, vocab_size: int, is_float32: bool, can_compute: bool
) -> PlainRunner:
    scales = RowScales(model)
    runners = [PlainRunner(model, vocab_size, way, scales) for way in ways_to_cache(model)]
    if not can_compute:  # as on ZeroGPU. The cache of older code would be only a guess.
        return next(runner for runner in runners if runner.caching.keyword != OLD_KEYWORD)
    uncached = PlainRunner(model, vocab_size, Caching(), scales)
    ordinary_tokens = np.linspace(vocab_size // 8, vocab_size // 2, 3 * HALF, dtype=int)
    start, end, other = ordinary_tokens.reshape(3, HALF).tolist()
    expected = _read(uncached, start + end)
    sway = _gap(_read(uncached, other + end)[HALF:], expected[HALF:])
    allowed = sway * (FLOAT32_SHARE if is_float32 else ROUNDED_SHARE)
    if _gap(_read(uncached, start), expected[:HALF]) > allowed:
        raise LabError(
            f"{model.name_or_path} is a {model.config.model_type} model whose tokens depend on "
            "those after them, so it is not a causal language model. Choose one that "
            "continues a text."
        )
    for runner in runners[:-1]:
        with contextlib.suppress(Exception):  # a model may fail in any way on a cache it lacks
            if _gap(_read_in_pieces(runner, start, end), expected[HALF:]) <= allowed:
                return runner
    return uncached
