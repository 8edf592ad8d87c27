"""Small models that fail on request, and loops that train them."""

import pytest
import torch
import transformers
from torch import nn

from optimum import attune

BAD_TOKEN = 7


class Gate(nn.Module):
    def forward(self, x, strength):
        return x * torch.exp(strength)


class Root(nn.Module):
    def forward(self, x, keep):
        return (x.square() * keep).sqrt()


class Net(nn.Module):
    """A large `strength` overflows in the forward pass. A `keep` of 0 gives NaN in the backward pass alone."""

    def __init__(self, width=4, dropout=0.0):
        super().__init__()
        self.first, self.gate, self.root = nn.Linear(3, width), Gate(), Root()
        self.drop, self.last = nn.Dropout(dropout), nn.Linear(width, 1)

    def forward(self, x, strength, keep=1.0):
        hidden = self.root(self.gate(self.first(x), strength).float(), keep)
        return self.last(self.drop(hidden))


def batch(strength=0.0, device="cpu", **others):
    return {"x": torch.randn(5, 3, device=device), "strength": torch.full((5, 1), strength, device=device), **others}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def train(model, optimizer, batches, loss=torch.mean):
    for inputs in batches:
        loss(model(**inputs)).backward()
        optimizer.step()
        optimizer.zero_grad()


def stopped(model, folder, batches, loss=torch.mean, **options):
    """The error that stops this training."""
    optimizer = sgd(model)
    with pytest.raises(attune.NonFiniteGradientError) as caught, attune.NanWatch(model, optimizer, folder, **options):
        train(model, optimizer, batches, loss)
    return caught.value


def origin(finding):
    return finding and (finding.path, finding.subject)


def copy_of(tensors):
    return [tensor.detach().clone() for tensor in tensors]


class Trap(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) / (ids != BAD_TOKEN)[..., None]


def llama(head="CausalLM"):
    """With tied weights and dropout. Its embedding divides by zero at BAD_TOKEN."""
    config = transformers.LlamaConfig(
        num_hidden_layers=1,
        hidden_size=16,
        intermediate_size=16,
        num_attention_heads=2,
        vocab_size=32,
        attention_dropout=0.1,
        tie_word_embeddings=True,
        pad_token_id=0,
        num_labels=1,
        use_cache=False,
    )
    model = getattr(transformers, f"LlamaFor{head}")(config)
    model.model.embed_tokens.__class__ = Trap
    return model.train()


def tokens(bad=False, device="cpu"):
    ids = torch.randint(BAD_TOKEN + 1, 32, (2, 6), device=device)
    ids[1, 2] = BAD_TOKEN if bad else 9
    return ids
