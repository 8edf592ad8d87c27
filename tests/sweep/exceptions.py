"""Config fields for the types that the general rules do not shrink. `...` leaves a field at its default."""

from tests.patches.tiny import VOCABULARY

_LINEAR_THEN_FULL = ["linear_attention", "full_attention"]
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_BLT_PART = {"hidden_size_global": 32, "num_key_value_heads": 4}
_BLOCK_SPARSE = {"block_size": 1, "num_random_blocks": 1}  # or it would swap in full attention for short inputs
_TOKENIZER = {"num_filters": 2, "downsampling_ratios": [2], "depths": [1, 1]}
_ZAMBA = {
    "num_hidden_layers": 3,
    "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    "attention_hidden_size": ...,
    "kv_channels": ...,
}

_MROPE = {"head_dim": 8, "rope_parameters": _ROPE | {"mrope_section": [1, 1, 2], "partial_rotary_factor": 1.0}}
_THREE_AXES = "cosmos3_edge glm4v glm4v_moe glm_image glm_ocr hunyuan_vl hy_v4_vl qwen2_5_vl qwen2_vl"

FIELDS = {
    **{f"{name}_text": _MROPE for name in _THREE_AXES.split()},
    "bamba": {"attn_layer_indices": [1]},
    "big_bird": _BLOCK_SPARSE,
    "bigbird_pegasus": _BLOCK_SPARSE,
    "blt": {"use_cache": False, "encoder_hash_byte_group_vocab": 32, "local_attention_window_len": 4},
    "blt_local_decoder": _BLT_PART,
    "blt_local_encoder": _BLT_PART,
    "bros": {"hidden_size": 64},
    "canine": {"num_hash_buckets": 64, "downsampling_rate": 2, "local_transformer_stride": 4},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [1, 1, 2]}}},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {
        "head_dim": 16,
        "swa_head_dim": 16,
        "swa_kv_lora_rank": 8,
        "swa_q_lora_rank": 8,
        "swa_qk_nope_head_dim": 8,
        "swa_v_head_dim": 8,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
    },
    "esm": {"vocab_size": VOCABULARY, "mask_token_id": 2},
    "esmc": {"num_key_value_heads": 4},
    "gemma3n_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "intermediate_size": 32,
        "activation_sparsity_pattern": [0.95, 0.0] * 2,
        "num_kv_shared_layers": 2,
    },
    "glm5_next_text": {"index_kpool": 2, "qk_rope_head_dim": 0},
    "granitemoehybrid": {"layer_types": _LINEAR_THEN_FULL},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "head_dim": 16,
        "kv_source_layers": ...,
        "index_num_heads": 2,
        "index_pool_size": 8,
        "index_compression": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
        "mlp_only_layers": [0],
    },
    "layoutlmv3": {"coordinate_size": 6, "shape_size": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "lilt": {"hidden_size": 48},
    "longformer": {"attention_window": 4},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 8},
    "mistral4": {"head_dim": ...},
    "nemo_speechlm": {"word_timestamp_config": {"blank_token_id": 1}},
    "nemotron": {"num_key_value_heads": 2},
    "neomme": {"head_dim": 16},
    "perceiver": {"num_latents": 4, "d_latents": 32, "num_self_attends_per_block": 1},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {
        "attn_layers": ["local", "lsh"],
        "axial_pos_embds": False,
        "hash_seed": 0,
        "attention_head_size": 8,
    },
    "vibevoice_asr": {"acoustic_tokenizer_encoder_config": _TOKENIZER, "semantic_tokenizer_encoder_config": _TOKENIZER},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
}
