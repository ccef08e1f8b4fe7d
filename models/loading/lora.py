"""Adapters, through PEFT. They stay unmerged, so each token of a pass may have its own scale."""

import copy
import re
from collections.abc import Sequence
from typing import Any

import torch
from peft import PeftModel
from peft.tuners import lora
from torch import nn
from transformers import PreTrainedModel

from decoding.protocol import LabError, in_brief
from models.loading.adapter import OLD_MULTIMODAL_KEYS, Adapter

ADAPTER = "default"
LORA_KEYS = (".lora_A.", ".lora_B.", ".lora_embedding_")
# The others, such as PiSSA and OLoRA, move a part of the base's weights into the adapter.
INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def is_plain_lora(module: nn.Module) -> bool:
    """Whether this layer adds `B @ A` to its base and does nothing else, as DoRA would."""
    is_lora = isinstance(module, lora.LoraLayer) and not isinstance(module, lora.ParamWrapper)
    return is_lora and not getattr(module, "lora_variant", None)


def resize_embeddings(model: PreTrainedModel, size: int) -> None:
    """New rows start as the mean of the old ones, so that loading is repeatable."""
    old_size = len(model.get_input_embeddings().weight)
    if size != old_size:
        model.resize_token_embeddings(size, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data[old_size:] = layer.weight.data[:old_size].mean(dim=0)


def _only_adds(model: PreTrainedModel, adapter: Adapter) -> bool:
    """PEFT saves embeddings beside a LoRA on them. Unchanged ones replace nothing."""
    keeps_weights = adapter.option("init_lora_weights") in INITS_THAT_KEEP_THE_BASE
    if not keeps_weights or adapter.option("layer_replication"):
        return False
    originals = model.state_dict()
    for key, saved in adapter.weights().items():
        original = originals.get(key)
        is_same = original is not None and torch.equal(original, saved.to(original))
        if not is_same and not any(part in key for part in LORA_KEYS):
            return False
    return True


def _follow_replication(model: PreTrainedModel, adapter: Adapter) -> None:
    """PEFT gives each copied layer a stale config, and leaves `layer_types` at the old depth."""
    config = model.config.get_text_config(decoder=True)
    origins = [index for span in adapter.option("layer_replication") for index in range(*span)]
    if kinds := getattr(config, "layer_types", None):
        if any(kinds[new] != kinds[old] for new, old in enumerate(origins[: len(kinds)])):
            raise LabError(
                f"The layer_replication of {adapter.name} puts layers in the place of others with "
                "another kind of attention, and transformers would mask them wrongly."
            )
        config.layer_types = [kinds[index] for index in origins]
    for module in model.modules():
        if type(vars(module).get("config")) is type(config):
            module.config = config


def _is_copy(adapted: PeftModel, key: str) -> bool:
    """PEFT may save a wrapped module's tensors under a second name, which it never reads."""
    wrapper = re.match(r".*\.(modules_to_save|token_adapter)(?=\.)", key)
    return bool(wrapper and wrapper[0] in dict(adapted.named_modules()))


def _load_adapter(model: PreTrainedModel, adapter: Adapter) -> None:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # a quick PiSSA changes the base by a random SVD
        adapted = PeftModel(model, copy.deepcopy(adapter.config), ADAPTER)
    report = adapted.load_adapter(
        adapter.name,
        ADAPTER,
        torch_device="cpu",
        key_mapping=OLD_MULTIMODAL_KEYS,
        strict_adapter_check="ignore",
    )
    if report.missing_keys:
        raise ValueError(f"it lacks {report.missing_keys[0]}")
    if strays := [key for key in report.unexpected_keys if not _is_copy(adapted, key)]:
        raise ValueError(f"the model has no place for {strays[0]}")


def attach_adapter(model: PreTrainedModel, adapter: Adapter) -> bool:
    """Load an adapter into `model` in place. Returns whether scale 0 would be the base model."""
    only_adds = _only_adds(model, adapter)
    try:
        _load_adapter(model, adapter)
    except (RuntimeError, ValueError, IndexError) as error:
        trained_on = adapter.config.base_model_name_or_path or "another model"
        raise LabError(
            f"The adapter {adapter.name} does not fit this model: it names {trained_on} as its "
            f"base. Load it on the model it was trained on. ({in_brief(error)})"
        ) from error
    if adapter.option("layer_replication"):
        _follow_replication(model, adapter)
    layers = [module for module in model.modules() if isinstance(module, lora.LoraLayer)]
    return only_adds and all(map(is_plain_lora, layers))


class TokenScales:
    """Multiplies what each LoRA layer adds by a scale for each row of the pass."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._scales: torch.Tensor | None = None
        self._kept_scales: torch.Tensor | None = None
        head = model.get_output_embeddings()
        for module in filter(is_plain_lora, model.modules()):
            if isinstance(module, lora.Embedding):
                module.register_forward_hook(self._scale_embedding)
            else:
                hook = self._scale_head if module is head else self._scale_update
                module.lora_B[ADAPTER].register_forward_hook(hook)

    def set(self, scales: Sequence[float], kept_rows: Sequence[int], device: torch.device) -> None:
        self._scales = self._kept_scales = None
        if any(scale != 1 for scale in scales):
            column = torch.tensor(scales, dtype=torch.float32)[:, None]
            self._scales, self._kept_scales = column.to(device), column[list(kept_rows)].to(device)

    def _scale_update(self, module: nn.Module, inputs: Any, update: torch.Tensor) -> torch.Tensor:
        return update if self._scales is None else update * self._scales.to(update)

    def _scale_head(self, module: nn.Module, inputs: Any, update: torch.Tensor) -> torch.Tensor:
        return update if self._kept_scales is None else update * self._kept_scales.to(update)

    def _scale_embedding(self, module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        if self._scales is None:
            return output
        return torch.lerp(module.base_layer(*inputs), output, self._scales.to(output))
