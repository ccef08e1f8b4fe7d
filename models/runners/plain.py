"""Runs any causal model as transformers does, one context at a time."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from decoding.protocol import UNLIMITED, Context, Extension, Logits, Variant
from models.lora import TokenScales
from models.runners import PASS_TOKENS

ATTENTION_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


class PlainContext:
    def __init__(self, runner: "PlainRunner", variant: Variant) -> None:
        self.runner = runner
        self.variant = variant
        self.tokens: list[int] = []
        self.cache: DynamicCache | None = None  # holds exactly `tokens`, or is rebuilt

    def rewind(self, length: int) -> None:
        if self.cache is not None and self.runner.can_rewind:
            self.cache.crop(length - len(self.tokens))
        else:
            self.cache = None
        del self.tokens[length:]

    def can_copy(self, length: int) -> bool:
        return self.cache is not None and self.runner.can_rewind

    def copy(self, source: Context, length: int) -> None:
        self._continue(source, copy.deepcopy(cast(PlainContext, source).cache), length)

    def take(self, source: Context, length: int) -> None:
        self._continue(source, cast(PlainContext, source).cache, length)
        source.close()

    def _continue(self, source: Context, cache: DynamicCache | None, length: int) -> None:
        self.tokens, self.cache = source.tokens[:], cache
        if length < len(self.tokens):
            self.rewind(length)

    def close(self) -> None:
        self.tokens, self.cache = [], None


class PlainRunner:
    def __init__(self, model: PreTrainedModel, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self._model = model
        self._parameters = inspect.signature(model.forward).parameters
        self._has_cache = "cache" in self._parameters and model._supports_default_dynamic_cache()
        self.can_rewind = not self._has_cache or (
            all(
                type(layer) in ATTENTION_LAYERS
                for layer in DynamicCache(config=model.config).layers
            )
        )
        self.pass_tokens = PASS_TOKENS if self._has_cache and self.can_rewind else UNLIMITED
        self._lora_scales = TokenScales(model)

    def open(self, capacity: int, variant: Variant) -> PlainContext:
        return PlainContext(self, variant)

    def _new_cache(self) -> DynamicCache:
        cache = DynamicCache(config=self._model.config)
        if self.can_rewind:
            # A sliding layer drops what a rewind needs. The mask applies the window anyway.
            cache.layers = [DynamicLayer() for _ in cache.layers]
        return cache

    def run(self, extensions: Sequence[Extension]) -> list[Logits]:
        contexts = [cast(PlainContext, extension.context) for extension in extensions]
        try:
            results = list(map(self._extend, contexts, extensions))
        except BaseException:
            for context in contexts:
                context.cache = None
            raise
        for context, extension in zip(contexts, extensions, strict=True):
            context.tokens += extension.tokens
        return results

    def _extend(self, context: PlainContext, extension: Extension) -> Logits:
        text = [*context.tokens, *extension.tokens]
        ends, start = [len(text)], len(context.tokens)
        if context.cache is None:
            context.cache, start = self._new_cache() if self._has_cache else None, 0
        elif not self.can_rewind:  # a recurrent state continues by one token at a time
            ends = list(range(start + 1, len(text) + 1))
        starts = [start, *ends[:-1]]
        logits = np.concatenate(
            [
                self._forward(context, text[first:end], end, extension.keep)
                for first, end in zip(starts, ends, strict=True)
            ]
        )
        return logits[len(logits) - extension.keep :]

    @torch.inference_mode()
    def _forward(self, context: PlainContext, tokens: list[int], length: int, keep: int) -> Logits:
        device = self._model.device
        options: dict[str, Any] = {"use_cache": self._has_cache, "logits_to_keep": max(keep, 1)}
        if self._has_cache:
            options["cache"] = context.cache
        if self.can_rewind:
            options["attention_mask"] = torch.ones(1, length, dtype=torch.long, device=device)
        options = {name: value for name, value in options.items() if name in self._parameters}
        self._lora_scales.set([context.variant.lora_scale], [0], device)
        output = self._model(input_ids=torch.tensor([tokens], device=device), **options)
        logits: Logits = output.logits[0, -max(keep, 1) :].float().cpu().numpy()
        return logits
