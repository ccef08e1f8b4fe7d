"""How many tokens a model's context holds, by its configuration."""

from typing import Any

from decoding.protocol import DynamicRope

# By precedence. These are the names that vLLM knows.
LENGTH_KEYS = (
    "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions",
    "max_sequence_length", "max_seq_length", "model_max_length", "seq_len",
)  # fmt: skip
UNSTATED_LENGTH = 1 << 20


def _rope(config: Any) -> dict[str, Any]:
    return getattr(config, "rope_parameters", None) or {}


def trained_length(config: Any) -> int:
    """As the configuration states it. NTK scaling counts from here."""
    rope = _rope(config)
    if rope.get("rope_type") == "longrope":
        # Past this, transformers switches frequencies for every context of the pass at once.
        return int(rope["original_max_position_embeddings"])
    stated = (getattr(config, key, None) for key in LENGTH_KEYS)
    return next((length for length in stated if length and length > 0), UNSTATED_LENGTH)


def context_length(config: Any) -> int:
    """With the stretch of any RoPE scaling that does not depend on the length of the text."""
    stated, rope = trained_length(config), _rope(config)
    if rope.get("rope_type") == "linear":
        return int(stated * rope["factor"])
    # Models with a RoPE for each kind of layer, such as Gemma 3, state their linear stretch.
    rope = rope.get("full_attention") or rope
    original = rope.get("original_max_position_embeddings") or stated
    if rope.get("rope_type") == "yarn":  # some state the stretched length, and some the original
        return max(stated, int(original * (rope.get("factor") or 1)))
    return stated


def dynamic_rope(config: Any) -> DynamicRope | None:
    rope = _rope(config)
    is_dynamic = rope.get("rope_type") == "dynamic" and rope.get("factor")
    return DynamicRope(rope["factor"], trained_length(config)) if is_dynamic else None
