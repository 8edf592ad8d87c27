"""One decoded token of a gated delta layer, from its input projections to its output projection."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ..backends import registry
from ..backends.base import Operation
from ._gated_delta_rule import gated_delta_rule
from ._gated_norm import gated_norm
from ._short_convolution import short_convolution

LARGEST_STATE = 2**16  # of one head, which a kernel holds whole


class DeltaStep(NamedTuple):
    """A backend's `delta_step(*tensors, ...)` returns `[B, 1, Hv * V]`, and advances the last two in place."""

    x: Tensor  # [B, 1, 2 * H * K + Hv * V]: the query, key and value before the convolution
    z: Tensor  # [B, 1, Hv * V]: the norm's gate
    a: Tensor  # [B, 1, Hv]
    b: Tensor  # [B, 1, Hv]
    convolution: Tensor  # [channels of x, W]
    log_rate: Tensor  # [Hv]
    bias: Tensor  # [Hv]
    norm: Tensor  # [V]
    window: Tensor  # [B, channels of x, W]: the last W values of x
    state: Tensor  # float32 [B, Hv, K, V]


def gates(a: Tensor, b: Tensor, log_rate: Tensor, bias: Tensor, largest_beta: float) -> tuple[Tensor, Tensor]:
    """The log decay and beta."""
    beta = b.sigmoid()
    return -log_rate.float().exp() * softplus(a.float() + bias), beta if largest_beta == 1 else beta * largest_beta


def delta_step(step: DeltaStep, *, largest_beta: float, eps: float, activation: str, backend: str) -> Tensor | None:
    """For a backend that `fusing_backend` has named. None, with nothing done, unless the tensors fit together."""
    x, state = step.x, step.state
    batch, heads, key_dim, value_dim = state.shape
    channels, size = step.convolution.shape
    key_heads, rest = divmod(channels - heads * value_dim, 2 * key_dim)
    per_token = [(batch, 1, width) for width in (channels, heads * value_dim, heads, heads)]
    shapes = [*per_token, (channels, size), (heads,), (heads,), (value_dim,), (batch, channels, size), state.shape]
    if (
        [it.shape for it in step] != shapes
        or not batch
        or key_heads < 1
        or rest
        or key_dim * value_dim > LARGEST_STATE
        or heads % key_heads
        or (state.dtype, step.window.dtype) != (torch.float32, x.dtype)
        or not (state.is_contiguous() and step.window.is_contiguous())
        or any(it.device != x.device or type(it) not in (Tensor, torch.nn.Parameter) for it in step)
        or any(it.requires_grad for it in (step if torch.is_grad_enabled() else step[-2:]))
    ):
        return None
    chosen: Any = registry.named(backend)
    return chosen.delta_step(*step, largest_beta=largest_beta, eps=eps, activation=activation)


def _reference(*tensors: Tensor, largest_beta: float, eps: float, activation: str) -> Tensor:
    x, z, a, b, convolution, log_rate, bias, norm, window, state = tensors
    _, heads, key_dim, value_dim = state.shape
    keys = (x.shape[2] - heads * value_dim) // 2
    window.copy_(torch.cat([window[:, :, 1:], x.mT], dim=2))
    parts = short_convolution(window.mT, convolution, widths=(keys, keys, heads * value_dim), backend="reference")
    q, k, v = (it[:, -1:].unflatten(2, (-1, dim)) for it, dim in zip(parts, (key_dim, key_dim, value_dim), strict=True))
    out, final = gated_delta_rule(
        q, k, v, *gates(a, b, log_rate, bias, largest_beta), initial_state=state, output_final_state=True,
        use_qk_l2norm_in_kernel=True, backend="reference",
    )  # fmt: skip
    assert final is not None
    state.copy_(final)
    return gated_norm(out, z.reshape(out.shape), norm, eps=eps, activation=activation, backend="reference").flatten(2)


registry.declare(Operation("delta_step", _reference))
