"""Adapters, through PEFT. They stay unmerged, so each token of a pass may have its own scale."""

from collections.abc import Sequence
from typing import Any

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from peft.tuners import lora
from torch import nn
from transformers import PreTrainedModel

from decoding.protocol import LabError, in_brief

ADAPTER = "default"
LORA_KEYS = (".lora_A.", ".lora_B.", ".lora_embedding_")


def is_plain_lora(module: nn.Module) -> bool:
    """Whether this layer adds `B @ A` to its base and does nothing else, as DoRA would."""
    is_lora = isinstance(module, lora.LoraLayer) and not isinstance(module, lora.ParamWrapper)
    return is_lora and not getattr(module, "lora_variant", None)


def grow_embeddings(model: PreTrainedModel, size: int) -> None:
    """New rows start as the mean of the old ones, so that loading is repeatable."""
    old_size = len(model.get_input_embeddings().weight)
    if size > old_size:
        model.resize_token_embeddings(size, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data[old_size:] = layer.weight.data[:old_size].mean(dim=0)


def _embedding_rows(model: PreTrainedModel, weights: dict[str, torch.Tensor]) -> int:
    """The size of the vocabulary that the adapter was trained with, if it saved its embeddings."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [name for name, module in model.named_modules() if module in ends]
    keys = [
        f"base_model.model.{name}{inner}.weight" for name in names for inner in ("", ".base_layer")
    ]
    return max((len(weights[key]) for key in keys if key in weights), default=0)


def _only_adds(model: PreTrainedModel, weights: dict[str, torch.Tensor]) -> bool:
    """PEFT saves embeddings beside a LoRA on them. Unchanged ones replace nothing."""
    originals = model.state_dict()
    for key, saved in weights.items():
        original = originals.get(key.removeprefix("base_model.model.").replace(".base_layer", ""))
        is_same = original is not None and torch.equal(original, saved.to(original))
        if not is_same and not any(part in key for part in LORA_KEYS):
            return False
    return True


def attach_adapter(model: PreTrainedModel, name: str) -> bool:
    """Load an adapter into `model` in place. Returns whether it can be scaled."""
    config = PeftConfig.from_pretrained(name)
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise LabError(
            f"The adapter {name} works on the prompt, not the weights. Use a LoRA adapter."
        )
    weights = load_peft_weights(name, device="cpu")
    grow_embeddings(model, _embedding_rows(model, weights))
    only_adds = _only_adds(model, weights)
    config.inference_mode = True
    try:
        PeftModel(model, config, ADAPTER).load_adapter(
            name, ADAPTER, torch_device="cpu", strict_adapter_check="error"
        )
    except (RuntimeError, ValueError) as error:
        detail = in_brief(error)
        trained_on = config.base_model_name_or_path or "another model"
        raise LabError(
            f"The adapter {name} does not fit this model: it names {trained_on} as its base. "
            f"Load it on the model it was trained on. ({detail})"
        ) from error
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
