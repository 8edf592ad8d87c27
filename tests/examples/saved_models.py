"""Tiny random models, saved with a tokenizer that has one token for each byte."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from optimum import attune
from tests.patches.tiny import tiny_model


def save_model(folder, model_type, **fields):
    """As in SmolLM2, there is no padding token."""
    vocabulary = {token: index for index, token in enumerate(["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)

    fields |= {"vocab_size": len(vocabulary), "eos_token_id": 0, "bos_token_id": 0}
    if model_type == "rwkv6":
        torch.manual_seed(0)
        model = attune.Rwkv6ForCausalLM(attune.Rwkv6Config(hidden_size=32, head_size=16, num_hidden_layers=2, **fields))
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    else:
        model = tiny_model(model_type, max_position_embeddings=512, **fields)
    model.save_pretrained(folder)
    return folder
