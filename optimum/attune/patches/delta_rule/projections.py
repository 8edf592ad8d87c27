"""The ways in which a gated delta layer holds its projections. They are called as modules, so any adapter runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Projected(NamedTuple):
    """Each is `[B, T, ...]`."""

    x: Tensor  # the queries, keys and values side by side, before the convolution
    z: Tensor  # the norm's gate
    a: Tensor  # for the decay
    b: Tensor  # for beta


class Projections(NamedTuple):
    inputs: tuple[str, ...]  # the children's names
    arrange: Callable[..., Projected]  # from the layer and their results
    norm: str
    out: str


def _by_key_head(layer: Any, wide: Tensor, narrow: Tensor) -> Projected:
    """Each key head's query, key, values and gates lie together."""
    values = layer.num_v_heads // layer.num_k_heads * layer.head_v_dim
    sizes = [layer.head_k_dim, layer.head_k_dim, values, values]
    *parts, z = (it.flatten(2) for it in wide.unflatten(2, (layer.num_k_heads, -1)).split(sizes, dim=3))
    b, a = (it.flatten(2) for it in narrow.unflatten(2, (layer.num_k_heads, -1)).chunk(2, dim=3))
    return Projected(torch.cat(parts, dim=2), z, a, b)


PROJECTIONS = {
    "joined": Projections(
        ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
        lambda layer, x, z, b, a: Projected(x, z, a, b),
        "norm",
        "out_proj",
    ),
    "by key head": Projections(("in_proj_qkvz", "in_proj_ba"), _by_key_head, "norm", "out_proj"),
    "apart": Projections(
        ("q_proj", "k_proj", "v_proj", "b_proj", "a_proj", "g_proj"),
        lambda layer, q, k, v, b, a, z: Projected(torch.cat([q, k, v], dim=2), z, a, b),
        "o_norm",
        "o_proj",
    ),
}
