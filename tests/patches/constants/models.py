"""Small models whose backward pass needs a constant buffer, and the pair loss that trips over it."""

import contextlib
import os
import sys
from unittest import mock

import torch
import transformers
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from optimum.attune.integrations.ddp import spare_constants
from optimum.attune.patches.constants import use_floats
from optimum.attune.patches.patcher import Patcher
from optimum.attune.patches.state import Options

VOCABULARY = 64
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class NormFactorAttention(nn.Module):
    """Attention as forks of Llama and GPT-NeoX write it: the scale and the causal mask are buffers."""

    def __init__(self, width=24, heads=2, norm_factor=None):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.register_buffer("bias", torch.ones(16, 16, dtype=torch.bool).tril(), persistent=False)
        self.register_buffer("norm_factor", torch.tensor(norm_factor or (width // heads) ** 0.5))

    def forward(self, hidden):
        batch, length, width = hidden.shape
        q, k, v = self.qkv(hidden).view(batch, length, 3 * self.heads, -1).transpose(1, 2).chunk(3, dim=1)
        scores = q @ k.transpose(-1, -2) / self.norm_factor
        scores = torch.where(self.bias[:length, :length], scores, torch.finfo(scores.dtype).min)
        return (scores.softmax(-1) @ v).transpose(1, 2).reshape(batch, length, width)


class NormFactorModel(nn.Module):
    def __init__(self, norm_factor=None):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 24)
        self.attention = NormFactorAttention(norm_factor=norm_factor)

    def forward(self, input_ids):
        return (self.attention(self.embed(input_ids)),)


_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 24, "max_position_embeddings": 16}
_LAYERS = {"intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_CONFIGS = {
    "gemma": {**_LAYERS, "num_key_value_heads": 1, "head_dim": 8},
    "bert": {**_LAYERS, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "gpt_neo": {"num_layers": 2, "num_heads": 2, "attention_types": [[["global", "local"], 1]], "window_size": 4},
}
NAMES = [*_CONFIGS, "norm_factor"]


def build(name):
    torch.manual_seed(0)
    if name == "norm_factor":
        return NormFactorModel()
    config = transformers.AutoConfig.for_model(name, **_SIZES, **_CONFIGS[name], bos_token_id=1, eos_token_id=2)
    config.use_cache = False
    return transformers.AutoModel.from_config(config, **({"add_pooling_layer": False} if name == "bert" else {}))


def tokens(seed=0, device="cpu"):
    return torch.randint(3, VOCABULARY, (2, 8), generator=torch.Generator().manual_seed(seed)).to(device)


class _Caller(nn.Module):
    """Holds a model whose gradients DDP leaves alone, and runs any function in its own forward pass."""

    def __init__(self, model):
        super().__init__()
        self.model, self.unused = model, nn.Parameter(next(model.parameters()).new_zeros(1))
        self._ddp_params_and_buffers_to_ignore = [
            f"model.{name}" for name, _ in model.named_parameters(remove_duplicate=False)
        ]

    def forward(self, function):
        return function()


class CountedWrites(DistributedDataParallel):
    """As up to torch 2.11, whose broadcast counts as a write."""

    def _sync_buffers(self):
        super()._sync_buffers()
        torch.autograd.graph.increment_version(self.modules_buffers)


_last_group = []


@contextlib.contextmanager
def broadcasting(model):
    """Gives a function that runs another as one forward pass of a real DDP around `model`, on one rank."""
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=LOOPBACK):
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    # If DDP freed the group while a worker still frees its tensors, each would wait for the other.
    _last_group[:] = [torch.distributed.group.WORLD]
    try:
        yield CountedWrites(_Caller(model))
    finally:
        torch.distributed.destroy_process_group()


def pair_gradients(model, broadcasts=None, seed=0):
    """Two forwards and one backward, as for a reward model's chosen and rejected text."""
    device = next(model.parameters()).device
    model.zero_grad()
    with broadcasts(model) if broadcasts else contextlib.nullcontext(lambda function: function()) as run:
        chosen, rejected = (run(lambda it=it: model(tokens(it, device))[0]) for it in (seed, seed + 100))
    nn.functional.softplus(rejected[..., 0] - chosen[..., 0]).mean().backward()
    return [parameter.grad.clone() for parameter in model.parameters() if parameter.grad is not None]


def repair_constants(model):
    """The two patches that concern buffers, and no other, so that every bit stays stock's."""
    return Patcher(model, Options()).apply([use_floats, spare_constants]).entries
