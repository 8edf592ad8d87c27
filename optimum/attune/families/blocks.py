"""Finds the feed-forward blocks of a model's layers."""

import re

from torch import nn

# Doge's CDMoE mixes its tokens.
_CLASS = re.compile(r"(MLP|Mlp|(?<!CD)MoE|Moe|MoeBlock|MoEBlock|FeedForward|DenseActDense|DenseGatedActDense)$")
_HALVES = ("fc1", "fc2")  # BART's layers, and their kin's, hold no module for the block.


def feed_forward_blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost ones. Some mixers hold a small network of their own, which is left alone."""
    blocks = []
    for name, child in module.named_children():
        if name in _HALVES or _CLASS.search(type(child).__name__):
            blocks.append(child)
        elif not name.endswith(("attn", "attention", "Attention")):
            blocks += feed_forward_blocks(child)
    return blocks
