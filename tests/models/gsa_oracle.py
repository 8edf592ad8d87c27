"""A GSA language model from its formulas, one token at a time, sharing no code with the package."""

import torch
from torch.nn.functional import conv1d, logsigmoid, pad, silu


def gsa_logits(weights, config, ids):
    """For one row of ids, in float64."""
    weights = {name: tensor.double() for name, tensor in weights.items()}
    hidden = weights["model.embeddings.weight"][ids]
    for index in range(config.num_hidden_layers):
        prefix = f"model.layers.{index}."
        own = {name[len(prefix) : -len(".weight")]: it for name, it in weights.items() if name.startswith(prefix)}
        hidden = hidden + _attention(own, config, _norm(hidden, config) * own["attn_norm"])
        y = _norm(hidden, config) * own["mlp_norm"]
        hidden = hidden + (silu(y @ own["mlp.gate_proj"].T) * (y @ own["mlp.up_proj"].T)) @ own["mlp.down_proj"].T
    return (_norm(hidden, config) * weights["model.norm.weight"]) @ weights["lm_head.weight"].T


def _norm(x, config):
    return x / (x.square().mean(-1, keepdim=True) + config.norm_eps).sqrt()


def _attention(own, config, x):
    heads, kv_heads = config.num_heads, config.num_kv_heads or config.num_heads

    def projected(name, count):
        y = x @ own[f"attn.{name}_proj"].T
        if (taps := own.get(f"attn.{name}_conv1d")) is not None:
            y = silu(conv1d(pad(y.T, (config.conv_size - 1, 0)), taps, groups=len(taps)).T)
        return y.reshape(len(x), count, -1).repeat_interleave(heads // count, dim=1)

    maps = {"swish": silu, "relu": torch.relu, "t2r": lambda y: (y @ own["attn.feature_map.layer"].T).relu()}
    q, k = maps[config.feature_map](projected("q", heads)), maps[config.feature_map](projected("k", kv_heads))
    v = silu(projected("v", kv_heads))
    kept = (logsigmoid(projected("f", kv_heads)) / config.gate_logit_normalizer).exp().unsqueeze(3)
    keys, values, outputs = 0, 0, []  # [H, M, K] and [H, M, V]
    for t in range(len(x)):
        keys = kept[t] * keys + (1 - kept[t]) * k[t, :, None]
        values = kept[t] * values + (1 - kept[t]) * v[t, :, None]
        outputs.append(((keys @ q[t, :, :, None]).softmax(1) * values).sum(1).flatten())
    out = torch.stack(outputs)
    out = _norm(silu(out), config) * own.get("attn.g_norm", 1) if config.output_norm else out
    return out @ own["attn.o_proj"].T
