"""Loads a checkpoint's weights, and picks the fastest runner that is exact for it."""

import contextlib
import copy
import os
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedModel

from decoding.protocol import Extension, LabError, Runner, Variant
from models import hub
from models.linear import Int8Linear, PackedLinear, Packer, replace_linears
from models.lora import attach_adapter, grow_embeddings
from models.recipe import Recipe
from models.runners import general, lean
from models.runners.plain import PlainRunner
from models.zero_gpu import is_zero_gpu


@dataclass(frozen=True)
class LoadedModel:
    runner: Runner
    dtype: str
    weight_bytes: int
    kv_token_bytes: int
    lora_is_scalable: bool


def bitsandbytes_config(bits: int, dtype: torch.dtype) -> BitsAndBytesConfig:
    return BitsAndBytesConfig(
        load_in_8bit=bits == 8,
        load_in_4bit=bits == 4,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
    )


def load_model(recipe: Recipe) -> LoadedModel:
    spec = recipe.checkpoint.spec
    with hub.reading(spec.base):
        model = _read_weights(recipe)
        grow_embeddings(model, len(recipe.checkpoint.tokenizer))
    is_scalable = False
    if spec.lora:
        with hub.reading(f"the adapter {spec.lora}"):
            is_scalable = attach_adapter(model, spec.lora)
    with hub.reading(spec.base):
        runner = _make_runner(recipe, model.eval().requires_grad_(False))
        if not is_zero_gpu():
            _warm_up(runner)
    dtype = str(recipe.dtype).removeprefix("torch.")
    return LoadedModel(runner, dtype, recipe.weight_bytes, _kv_token_bytes(recipe), is_scalable)


def _kv_token_bytes(recipe: Recipe) -> int:
    with contextlib.suppress(AttributeError):
        return recipe.layout().token_bytes
    return 0  # a model without attention keeps nothing for each token


def _read_weights(recipe: Recipe) -> PreTrainedModel:
    spec, hardware = recipe.checkpoint.spec, recipe.hardware
    config = copy.deepcopy(recipe.checkpoint.config)
    options: dict[str, Any] = {"dtype": recipe.float_dtype, "device_map": {"": hardware.device}}
    if recipe.kernels and recipe.dtype != torch.float32:
        # In the file's own type the weights are only mapped, and packing converts them.
        config.dtype, options["dtype"] = None, "auto"
    if len(hardware.gpus) > 1 and not spec.is_draft:
        options.update(device_map="auto", max_memory=hardware.free_gpu_bytes())
    if is_zero_gpu():  # its pretended GPU exists on this thread alone
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    if spec.bits:
        options["quantization_config"] = bitsandbytes_config(spec.bits, recipe.float_dtype)
    model, report = AutoModelForCausalLM.from_pretrained(
        spec.base,
        config=config,
        trust_remote_code=spec.trust_remote_code,
        use_kernels=False,  # on a GPU, transformers would fetch code from the Hub
        output_loading_info=True,
        **options,
    )
    if missing := sorted(report["missing_keys"]):
        raise LabError(
            f"{spec.base} lacks {len(missing)} weights of a causal language model, such as "
            f"{missing[0]}. Choose a model that was trained to generate text."
        )
    loaded: PreTrainedModel = model
    return loaded


def _make_runner(recipe: Recipe, model: PreTrainedModel) -> Runner:
    vocab_size = model.config.get_text_config(decoder=True).vocab_size
    if not recipe.is_general:
        return PlainRunner(model, vocab_size)
    layout, spec = recipe.layout(), recipe.checkpoint.spec
    if recipe.kernels:
        packer = Packer(model, recipe.dtype, recipe.kernels)
        if lean.supports(model):
            return lean.LeanRunner(model, layout, packer)
        replace_linears(model, lambda layer: PackedLinear(layer, packer))
        _compute_in_float32(model)
    elif recipe.dtype == torch.int8:
        replace_linears(model, Int8Linear)
    return general.GeneralRunner(
        model, vocab_size, layout, recipe.kernels, spec.flash_attention, spec.uses_ntk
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
