"""Loads a checkpoint's weights, and picks the fastest runner that is exact for it."""

import contextlib
import copy
import os
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from decoding.protocol import Extension, LabError, Runner, Variant
from models.cache.kv import KVLayout
from models.loading import hub
from models.loading.architecture import TRANSPARENT_WRAPPERS, text_model
from models.loading.load_plan import Recipe
from models.loading.lora import attach_adapter, resize_embeddings
from models.loading.quantization import convert_floats, quantization_config, spare_narrow_layers
from models.loading.zero_gpu import is_zero_gpu
from models.runners import general, lean
from models.runners.linear import Int8Linear, PackedLinear, Packer, replace_linears
from models.runners.plain import PlainRunner
from models.runners.trial import plain_runner


@dataclass(frozen=True)
class LoadedModel:
    runner: Runner
    dtype: str
    weight_bytes: int  # that a pass reads
    kv_token_bytes: int
    lora_is_scalable: bool
    warnings: list[str]


def load_model(recipe: Recipe) -> LoadedModel:
    checkpoint, base = recipe.checkpoint, recipe.checkpoint.spec.base
    what, adapter = f"{base}, a {checkpoint.config.model_type} model", checkpoint.adapter
    with hub.reading(what):
        model = _read_weights(recipe)
        if adapter and not adapter.is_multimodal:
            model = text_model(model)
        resize_embeddings(model, checkpoint.vocab_size)
    is_scalable = False
    if adapter:
        with hub.reading(f"the adapter {adapter.name}"):
            is_scalable = attach_adapter(model, adapter)
    # From here on, facts come from the model itself: an adapter may have changed them.
    with hub.reading(what):
        if model.config.model_type in TRANSPARENT_WRAPPERS:
            model = text_model(model)
        runner = _make_runner(recipe, model.eval().requires_grad_(False))
        if not is_zero_gpu():
            _warm_up(runner)
    recipe.hardware.empty_cache()
    is_uncached = isinstance(runner, PlainRunner) and not runner.caching.keyword
    return LoadedModel(
        runner,
        str(recipe.dtype).removeprefix("torch."),
        recipe.footprint.read,
        _kv_token_bytes(recipe, model),
        is_scalable,
        [f"{base} has no cache that works here, so long texts will be slow."] * is_uncached,
    )


def _layout(recipe: Recipe, model: PreTrainedModel) -> KVLayout:
    return KVLayout.of(model.config, recipe.cache_dtype, recipe.checkpoint.spec.window)


def _kv_token_bytes(recipe: Recipe, model: PreTrainedModel) -> int:
    with contextlib.suppress(AttributeError):
        return _layout(recipe, model).token_bytes
    return 0  # a model without attention keeps nothing for each token


def _read_weights(recipe: Recipe) -> PreTrainedModel:
    checkpoint, spec, hardware = recipe.checkpoint, recipe.checkpoint.spec, recipe.hardware
    config = copy.deepcopy(checkpoint.config)
    options = {"dtype": recipe.float_dtype, **hardware.loading_options(spreads=not spec.is_draft)}
    if asked := quantization_config(spec, recipe.float_dtype):
        options["quantization_config"] = asked
    elif recipe.kernels and recipe.dtype != torch.float32:
        # In the file's own type the weights are only mapped, and packing converts them.
        config.dtype, options["dtype"] = None, "auto"
    if is_zero_gpu():  # its pretended GPU exists on this thread alone
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    model, report = checkpoint.auto_class.from_pretrained(
        spec.base,
        config=config,
        output_loading_info=True,
        **spec.base_options,
        **options,
    )
    if missing := sorted(report["missing_keys"]):
        raise LabError(
            f"{spec.base}, a {config.model_type} model, lacks {len(missing)} weights of a causal "
            f"language model, such as {missing[0]}. Choose a model that was trained to generate "
            "text."
        )
    if checkpoint.quantization:
        convert_floats(model, recipe.float_dtype)
    spare_narrow_layers(model)
    loaded: PreTrainedModel = model
    return loaded


def _make_runner(recipe: Recipe, model: PreTrainedModel) -> Runner:
    spec, vocab_size = recipe.checkpoint.spec, recipe.checkpoint.vocab_size
    if not recipe.is_general:
        is_float32 = recipe.dtype == torch.float32 and not recipe.is_quantized
        return plain_runner(model, vocab_size, is_float32)
    layout = _layout(recipe, model)
    if recipe.kernels:
        packer = Packer(model, recipe.dtype, recipe.kernels)
        if lean.supports(model):
            return lean.LeanRunner(model, layout, packer)
        replace_linears(model, lambda layer: PackedLinear(layer, packer))
        _compute_in_float32(model)
    elif recipe.dtype == torch.int8:
        replace_linears(model, Int8Linear)
    stretches_rope = spec.uses_ntk or bool(recipe.dynamic_rope)
    return general.GeneralRunner(
        model, vocab_size, layout, recipe.kernels, spec.flash_attention, stretches_rope
    )


def _compute_in_float32(model: PreTrainedModel) -> None:
    """All but the token embeddings, which are large: their rows convert as they are read."""
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_hook(lambda module, inputs, rows: rows.float())
    large = {id(weight) for weight in embeddings.parameters()}
    for weight in model.parameters():
        if id(weight) not in large:
            weight.data = weight.data.float()


def _warm_up(runner: Runner) -> None:
    """Compiles the kernels, and finds what cannot run now rather than in the first answer."""
    context = runner.open(2, Variant())
    runner.run([Extension(context, [0, 0], keep=1)])
    context.close()
