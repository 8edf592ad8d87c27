"""Tiny random models of any transformers type, and padded batches for them."""

import copy

import torch
import transformers
from transformers.models.auto import modeling_auto

from optimum import attune

VOCABULARY = 96
LENGTH = 11
_SIZES = {
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim pooler_hidden_size "
    "intermediate_size d_ff ffn_dim n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size "
    "shared_expert_intermediate_size intermediate_size_mlp ffn_hidden_size expert_ffn_hidden_size lru_width",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers num_experts_per_tok num_key_value_heads",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads num_experts "
    "num_local_experts n_routed_experts sliding_window attention_chunk_size local_attention index_topk "
    "block_size num_global_tokens",
    8: "head_dim d_kv kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim rotary_dim",
    1: "n_group topk_group first_k_dense_replace",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "max_position_embeddings n_positions",
    0: "pad_token_id",
}
_KINDS = (
    (modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForSeq2SeqLM),
    (modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, transformers.AutoModelForMaskedLM),
    (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM),
)


def _shrunk(config):
    defaults = config.to_dict()
    fields = {name: size for size, names in _SIZES.items() for name in names.split() if type(defaults.get(name)) is int}
    if "kv_lora_rank" in fields:
        fields["num_key_value_heads"] = 4
    for name in ("layer_types", "mlp_layer_types"):
        if kinds := list(dict.fromkeys(defaults.get(name) or ())):
            fields[name] = [kinds[0], kinds[-1]]
    fields.update({name: 0.0 for name, value in defaults.items() if "drop" in name and isinstance(value, float)})
    fields.update({name: 1 for name in ("bos_token_id", "eos_token_id") if defaults.get(name) is not None})
    if config.is_encoder_decoder:
        fields["decoder_start_token_id"] = 2
    if "attention_types" in defaults:
        fields["attention_types"] = [[["global", "local"], 1]]
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            fields[name] = {"model_type": part.model_type, **_shrunk(part)}
    return fields


def tiny_config(model_type, **fields):
    config_class = transformers.CONFIG_MAPPING[model_type]
    return config_class(**{**_shrunk(config_class()), "pad_token_id": 0, **fields})


def auto_class(model_type):
    return next((auto for names, auto in _KINDS if model_type in names), transformers.AutoModel)


def tiny_model(model_type, attn_implementation=None, **fields):
    """The same weights on every call, in eval mode, and large enough for a wrong mask to show."""
    torch.manual_seed(0)
    config = tiny_config(model_type, **fields)
    model = auto_class(model_type).from_config(config, attn_implementation=attn_implementation)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()


def stock_and_patched(model_type, device, attn_implementation=None, **fields):
    stock = tiny_model(model_type, attn_implementation, **fields).to(device)
    patched = copy.deepcopy(stock)
    attune.patch(patched)
    return stock, patched


def batch_for(model, padding="left"):
    """Three rows of different lengths; `padding` is "left", "right", "ones" (a mask that hides nothing) or None."""
    ids = torch.randint(3, VOCABULARY, (3, LENGTH), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(LENGTH) < torch.tensor([[LENGTH], [7], [3]])
    mask = {"left": mask.flip(1), "right": mask}.get(padding, torch.ones_like(mask))
    batch = {"input_ids": ids * mask}
    if padding is not None:
        batch["attention_mask"] = mask.long()
    if model.config.is_encoder_decoder:
        batch["decoder_input_ids"] = ids[:, :6]
    return {name: tensor.to(model.device) for name, tensor in batch.items()}


def real_outputs(model, batch, **options):
    """The model's first output at the positions that are not padding."""
    output = model(**batch, **options)[0]
    if "attention_mask" not in batch or "decoder_input_ids" in batch:
        return output
    return output[batch["attention_mask"].bool()]


def loss_of(output):
    return output.float().sin().mean()


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_matches(patched, stock, batch, **options):
    """Outputs on real tokens and all gradients agree to float32's limit."""
    ours, theirs = real_outputs(patched, batch, **options), real_outputs(stock, batch, **options)
    assert relative_error(ours, theirs) < 1e-4
    assert relative_error(gradients(patched, loss_of(ours)), gradients(stock, loss_of(theirs))) < 1e-4
