"""The Llama family on a CPU, with fused projections and a whole pass in one call to the kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from peft.tuners import lora
from transformers import PreTrainedModel

from decoding.protocol import REWIND_TOKENS, UNLIMITED, Extension, Logits, Variant
from models.cache.kv import KVLayout, Slot
from models.cache.positions import Rope
from models.kernels import rowwise
from models.kernels.packed import PackedMatrix, aligned, new_rows, pad
from models.kernels.program import Program
from models.loading.lora import ADAPTER, is_plain_lora
from models.runners import PASS_TOKENS
from models.runners.attention import add_attention
from models.runners.batch import PLACE_WIDTH, Batch
from models.runners.linear import Packer

ARCHITECTURES = frozenset({"llama", "mistral", "qwen2", "qwen3"})
KEPT_PROGRAMS = 48


def supports(model: PreTrainedModel) -> bool:
    """Adapters that do more than add to linear layers need PEFT's own code."""

    def is_known(module: Any) -> bool:
        if not type(module).__module__.startswith("peft."):
            return True
        return (
            type(module) is lora.Linear and is_plain_lora(module) and not module.lora_bias[ADAPTER]
        )

    config = model.config
    is_llama = config.model_type in ARCHITECTURES and config.hidden_act == "silu"
    return is_llama and all(map(is_known, model.modules()))


class Projection:
    """Linear layers that share an input, with their LoRA updates."""

    def __init__(self, packer: Packer, *layers: Any) -> None:
        self.widths = [layer.out_features for layer in layers]
        self.matrix = packer.pack([getattr(layer, "base_layer", layer) for layer in layers])
        self._updates = []
        for offset, layer in zip(self.matrix.offsets, layers, strict=True):
            if isinstance(layer, lora.Linear):
                down = layer.lora_A[ADAPTER].weight
                up = layer.lora_B[ADAPTER].weight * layer.scaling[ADAPTER]
                packed = [PackedMatrix(packer.arena, torch.float32, [w]) for w in (down, up)]
                self._updates.append((offset, packed[0], packed[1]))

    def apply(
        self,
        program: Program,
        source: torch.Tensor,
        output: torch.Tensor,
        lora_scales: torch.Tensor,
        add: bool = False,
    ) -> list[torch.Tensor]:
        """Add the steps. Returns each layer's columns of `output`."""
        self.matrix.multiply(program, source, output, add)
        for offset, down, up in self._updates:
            low = program.scratch("low rank", (len(source), down.width), torch.float32)
            down.multiply(program, source, low)
            program.add(rowwise.scale_rows, len(low), low, down.width, lora_scales)
            up.multiply(program, low, output[:, offset:], add=True)
        spans = zip(self.matrix.offsets, self.widths, strict=True)
        return [output[:, offset : offset + width] for offset, width in spans]


class Layer:
    def __init__(self, layer: Any, packer: Packer) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.attention_norm = pad(layer.input_layernorm.weight)
        self.query_key_value = Projection(
            packer, attention.q_proj, attention.k_proj, attention.v_proj
        )
        self.head_norms = [
            pad(getattr(attention, name).weight) if hasattr(attention, name) else None
            for name in ("q_norm", "k_norm")
        ]
        self.scaling: float = attention.scaling
        owner = attention.config if attention.config.model_type == "mistral" else attention
        self.reach: int = getattr(owner, "sliding_window", None) or UNLIMITED
        self.attention_output = Projection(packer, attention.o_proj)
        self.mlp_norm = pad(layer.post_attention_layernorm.weight)
        self.gate_up = Projection(packer, mlp.gate_proj, mlp.up_proj)
        self.down = Projection(packer, mlp.down_proj)


class LeanRunner:
    can_rewind = True

    def __init__(self, model: Any, layout: KVLayout, packer: Packer) -> None:
        config = model.config
        self.pass_tokens = REWIND_TOKENS if layout.window else PASS_TOKENS
        self._layout = layout
        self._target = packer.target
        self._hidden_size: int = config.hidden_size
        self._epsilon: float = config.rms_norm_eps
        self._embeddings = model.model.embed_tokens.weight.detach()
        self._rope = Rope(model.model.rotary_emb, layout.window)
        self._layers = [Layer(layer, packer) for layer in model.model.layers]
        self._final_norm = pad(model.model.norm.weight)
        self._head = Projection(packer, model.lm_head)
        self.vocab_size = len(self._embeddings)

        first = self._layers[0]
        widths = {
            "hidden": config.hidden_size,
            "normed": config.hidden_size,
            "query_key_value": first.query_key_value.matrix.width,
            "attended": first.query_key_value.widths[0],
            "gate_up": first.gate_up.matrix.width,
            "gated": config.intermediate_size,
        }
        self._rows = {name: new_rows(PASS_TOKENS, width) for name, width in widths.items()}
        self._sink_queries = torch.empty_like(self._rows["query_key_value"])
        self._logits = torch.empty(PASS_TOKENS, aligned(self.vocab_size), dtype=torch.float32)
        self._turns, self._sink_turns = torch.empty(
            2, PASS_TOKENS, 2, layout.head_dim // 2, dtype=torch.float32
        )
        self._places = torch.empty(PASS_TOKENS, PLACE_WIDTH, dtype=torch.int64)
        self._lora_scales, self._kept_scales = torch.empty(2, PASS_TOKENS, dtype=torch.float32)
        self._all_rows, self._kept_rows = torch.arange(PASS_TOKENS), torch.arange(PASS_TOKENS)
        self._programs: dict[tuple[int, int], Program] = {}

    def open(self, capacity: int, variant: Variant) -> Slot:
        return Slot(self, self._layout, capacity, variant)

    def run(self, extensions: Sequence[Extension]) -> list[Logits]:
        batch = Batch(extensions)
        rows, kept = len(batch.tokens), len(batch.kept_rows)
        self._rows["hidden"][:rows, : self._hidden_size] = self._embeddings[batch.tokens]
        self._set_turns(self._turns, self._rope.angles(batch.positions, batch.alphas))
        if self._layout.window:
            self._set_turns(self._sink_turns, self._rope.sink_angles(batch.positions, batch.alphas))
        self._places.numpy()[:rows] = batch.places(self._layout.window)
        self._lora_scales.numpy()[:rows] = batch.lora_scales
        self._kept_rows.numpy()[:kept] = batch.kept_rows
        self._kept_scales.numpy()[:kept] = [batch.lora_scales[row] for row in batch.kept_rows]

        program = self._programs.pop((rows, kept), None) or self._write_program(rows, kept)
        self._programs[rows, kept] = program
        if len(self._programs) > KEPT_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        program.run()
        return batch.commit(self._logits.numpy()[:kept, : self.vocab_size].copy())

    def _set_turns(self, turns: torch.Tensor, angles: np.ndarray) -> None:
        # In float64, so that no row's rounding depends on its place in the pass.
        turns.numpy()[: len(angles), 0] = np.cos(angles) * self._rope.gain
        turns.numpy()[: len(angles), 1] = np.sin(angles) * self._rope.gain

    def _write_program(self, rows: int, kept: int) -> Program:
        program = Program(self._target)
        hidden, normed, query_key_value, attended, gate_up, gated = (
            buffer[:rows] for buffer in self._rows.values()
        )
        scales, head_dim = self._lora_scales, self._layout.head_dim

        def normalise(weight: torch.Tensor, picked: torch.Tensor, count: int) -> None:
            program.add(
                rowwise.rms_norm, count, hidden, picked, weight, normed, hidden.stride(0),
                width=self._hidden_size, epsilon=self._epsilon,
            )  # fmt: skip

        def rotate(
            part: torch.Tensor, output: torch.Tensor, turns: torch.Tensor, norm: torch.Tensor | None
        ) -> None:
            program.add(
                rowwise.rotate, rows, part, output, part.stride(0), part.shape[1] // head_dim,
                turns, norm, head_dim=head_dim, epsilon=self._epsilon,
            )  # fmt: skip

        for index, layer in enumerate(self._layers):
            normalise(layer.attention_norm, self._all_rows, rows)
            query, key, value = layer.query_key_value.apply(
                program, normed, query_key_value, scales
            )
            sink_query = query
            if self._layout.window:
                sink_query = self._sink_queries
                rotate(query, sink_query, self._sink_turns, layer.head_norms[0])
            for part, norm in zip((query, key), layer.head_norms, strict=True):
                rotate(part, part, self._turns, norm)
            add_attention(
                program, self._layout, self._places, index, (query, sink_query, key, value),
                attended, layer.scaling, layer.reach,
            )  # fmt: skip
            layer.attention_output.apply(program, attended, hidden, scales, add=True)
            normalise(layer.mlp_norm, self._all_rows, rows)
            layer.gate_up.apply(program, normed, gate_up, scales)
            panels = gated.numel() // self._target.panel
            program.add(rowwise.silu_gate, panels, gate_up, gated, gated.stride(0))
            layer.down.apply(program, gated, hidden, scales, add=True)
        if kept:
            normalise(self._final_norm, self._kept_rows, kept)
            self._head.apply(program, normed[:kept], self._logits[:kept], self._kept_scales)
        return program
