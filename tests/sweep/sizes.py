"""Shrinks any transformers config to a tiny one that keeps each kind of layer."""

import transformers

from tests.patches.tiny import VOCABULARY

from .exceptions import FIELDS

_SIZES = {
    32: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim
    pooler_hidden_size intermediate_size d_ff dff ffn_dim n_inner d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim
    moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp ffn_hidden_size expert_ffn_hidden_size
    lru_width shared_intermediate_size dense_intermediate_size moe_shared_expert_intermediate_size dim_ff
    feed_forward_size input_embedding_size output_embedding_size attention_hidden_size entity_emb_size
    prefix_dense_intermediate_size mlp_dim projection_dim cross_attention_hidden_size adapter_in_dim adapter_out_dim
    adapter_input_size audio_hidden_size downsample_hidden_size pronunciation_embed_dim shape_embed_dim""",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth
    num_encoder_layers num_experts_per_tok num_key_value_heads moe_topk moe_k top_k_experts linear_num_key_heads
    num_global_key_value_heads swa_num_key_value_heads o_groups num_experts_per_token""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads num_experts
    num_local_experts n_routed_experts sliding_window attention_chunk_size local_attention index_topk block_size
    num_global_tokens moe_num_experts linear_num_value_heads linear_num_heads index_n_heads mamba_chunk_size
    chunk_size window_size attention_window_size sliding_window_size zero_expert_num swa_num_attention_heads
    num_encoder_attention_heads num_decoder_attention_heads local_radius global_block_size""",
    8: """head_dim d_kv d_head dim_head kv_lora_rank q_lora_rank o_lora_rank qk_rope_head_dim qk_nope_head_dim
    rotary_dim linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state state_size ssm_state_size
    hidden_size_per_layer_input global_head_dim swa_head_dim kv_channels mamba_n_heads mamba_num_heads mamba_d_head
    mamba_head_dim v_head_dim entity_vocab_size""",
    16: "index_head_dim",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups num_expert_group",
    VOCABULARY: """vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size
    unpadded_vocab_size shape_vocab_size""",
    64: "max_position_embeddings n_positions mamba_d_ssm",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}


def tiny_config(model_type):
    config_class = transformers.CONFIG_MAPPING[model_type]
    return config_class(**_shrunk(config_class()))


def _shrunk(config):
    defaults = config.to_dict()
    fields = {name: size for name, size in _SIZE_OF.items() if type(defaults.get(name)) is int}
    fields |= {name: 0.0 for name, value in defaults.items() if "drop" in name and isinstance(value, float)}
    fields |= {name: token for name, token in _TOKENS.items() if name in defaults}
    if config.is_encoder_decoder:
        fields["decoder_start_token_id"] = 2
    if "kv_lora_rank" in fields:
        fields["num_key_value_heads"] = 4
    fields |= _fewest_layers(defaults, fields)
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            fields[name] = {"model_type": part.model_type, **_shrunk(part)}
    for name, value in FIELDS.get(config.model_type, {}).items():
        fields[name] = fields[name] | value if isinstance(fields.get(name), dict) else value
    return {name: value for name, value in fields.items() if value is not ...}


def _fewest_layers(defaults, fields):
    """Cuts every list that has an item for each layer to one layer of each kind, and at least two."""
    count = next((name for name in ("num_hidden_layers", "num_layers") if name in fields), None)
    lists = {
        name: value
        for name, value in defaults.items()
        if count and isinstance(value, list | tuple) and len(value) == defaults[count] > 2
    }
    kinds = list(zip(*(value for value in lists.values() if isinstance(value[0], str)), strict=True))
    kept = [kinds.index(kind) for kind in dict.fromkeys(kinds)]
    kept = kept if len(kept) > 1 else [0, -1]
    return {name: [value[i] for i in kept] for name, value in lists.items()} | ({count: len(kept)} if lists else {})
