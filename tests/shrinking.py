"""A tiny random model of any architecture, made by shrinking its default configuration."""

import dataclasses

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from tests.tiny import END, START, VOCAB_SIZE

SIZES = {
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
    64: """hidden_size d_model n_embd embedding_size word_embed_proj_dim emb_dim embed_dim
        intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim dff d_inner ffn_hidden_size
        intermediate_size_mlp dense_intermediate_size lru_width attention_hidden_size
        input_embedding_size output_embedding_size dim_ff""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank""",
    16: """head_dim v_head_dim qk_nope_head_dim qk_rope_head_dim global_head_dim kv_channels dim_head
        linear_key_head_dim linear_value_head_dim index_head_dim hidden_size_per_layer_input
        mamba_d_state mamba_chunk_size chunk_size ssm_state_size state_size""",
    8: "sliding_window attention_chunk_size window_size rotary_dim attention_window_size",
    4: """num_attention_heads n_head n_heads num_heads num_key_value_heads decoder_attention_heads
        encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        linear_num_key_heads linear_num_value_heads index_n_heads num_decoder_attention_heads
        num_encoder_attention_heads num_hidden_layers n_layer n_layers num_layers decoder_layers
        encoder_layers depth num_decoder_layers num_encoder_layers""",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group first_k_dense_replace",
    0: "num_kv_shared_layers",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
TOKENS = {"bos_token_id": START, "eos_token_id": END, "pad_token_id": END, "is_decoder": True}
# Where the sizes above contradict each other, or leave out what is particular to an architecture.
CHANGES = {}


def _options(kind, changes):
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    options = {name: value for name, value in TOKENS.items() if name in defaults}
    for name, default in defaults.items():
        if name in SMALL and (default is not None or name in ("head_dim", "num_key_value_heads")):
            options[name] = SMALL[name]
    return options | changes


def shrunken_config(kind, changes=None):
    changes = CHANGES.get(kind.model_type, {}) | (changes or {})
    options = _options(kind, changes)
    if kind.sub_configs:
        usual = kind()
        for name in kind.sub_configs:
            if isinstance(part := getattr(usual, name, None), PreTrainedConfig):
                options[name] = shrunken_config(type(part), changes.get(name))
    return kind(**options)


def shrunken_model(architecture, auto=AutoModelForCausalLM, **changes):
    config = shrunken_config(CONFIG_MAPPING[architecture], changes)
    with torch.device("meta"):
        if (size := auto.from_config(config).num_parameters()) > 10**8:
            raise MemoryError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point():
                weight.add_(torch.randn_like(weight) * 0.1)
    return model
