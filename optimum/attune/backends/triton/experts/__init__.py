"""Experts as two grouped products over the tokens sorted by expert, with no host read and no atomic addition.

A token's share multiplies the activation, so neither the sorted inputs nor the experts' results need be kept.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .operations import run


class _Expand(Function):
    """From `x` [N, H] to each sorted row's product with its expert's `weight` [E, W, H]: [N * K, W]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, tokens: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, tokens, rows, ends)
        return run("grouped_product", x.index_select(0, tokens), weight.mT, ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, tokens, rows, ends = ctx.saved_tensors
        d_x = d_weight = None
        if ctx.needs_input_grad[0]:
            d_x = run("combine", run("grouped_product", d_out, weight, ends), rows, ends, x.dtype)
        if ctx.needs_input_grad[1]:
            d_weight = _weight_gradient(weight, d_out, x.index_select(0, tokens), ends)
        return d_x, d_weight, None, None, None


class _Contract(Function):
    """From `hidden` [N * K, I] through `weight` [E, H, I] to each token's sum, [N, H]."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, tokens: Tensor, rows: Tensor, ends: Tensor, dtype: Any
    ) -> Tensor:
        ctx.save_for_backward(hidden if ctx.needs_input_grad[1] else None, weight, tokens, ends)
        return run("combine", run("grouped_product", hidden, weight.mT, ends), rows, ends, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, tokens, ends = ctx.saved_tensors
        d_rows = d_out.to(weight.dtype).index_select(0, tokens)
        d_hidden = run("grouped_product", d_rows, weight, ends) if ctx.needs_input_grad[0] else None
        d_weight = None if hidden is None else _weight_gradient(weight, d_rows, hidden, ends)
        return d_hidden, d_weight, None, None, None, None


def _weight_gradient(weight: Tensor, d_out: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    """In the weight's own layout, which autograd would otherwise copy it into."""
    if weight.is_contiguous():
        return run("grouped_outer", d_out, x, ends)
    return run("grouped_outer", x, d_out, ends).mT


class _SharedActivation(Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, shares: Tensor, *options: Any) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(hidden, shares)
        return run("activate", hidden, shares, *options)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return *run("activate_backward", *ctx.saved_tensors, d_out, *ctx.options), None, None


class TritonExperts:
    def experts(
        self, x: Tensor, chosen: Tensor, shares: Tensor, up: Tensor, down: Tensor, up_bias: Tensor | None,
        down_bias: Tensor | None, *, activation: str | Callable[[Tensor], Tensor], gated: bool, out_dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        count, chosen, shares = len(up), chosen.clamp(max=len(up)), shares.float()
        owners, order = chosen.flatten().to(torch.int16 if count < 2**15 else torch.int32).sort(stable=True)
        numbers = torch.arange(max(count, len(order)), device=x.device)
        ends = torch.searchsorted(owners, numbers[:count].to(owners.dtype), right=True, out_int32=True)
        rows = torch.empty_like(order).scatter_(0, order, numbers[: len(order)]).view(chosen.shape)
        routing = order // chosen.shape[1], rows, ends
        # Rows that have no expert come last, and the products leave them unwritten.
        is_routed = owners < count
        sorted_shares = torch.where(is_routed, shares.flatten().index_select(0, order), 0.0)

        with torch.autocast(x.device.type, enabled=False):
            hidden = _Expand.apply(x, up, *routing)
            if up_bias is not None:  # As a product, its gradient is summed in a fixed order.
                hidden = hidden.addmm((owners[:, None] == numbers[:count]).to(x.dtype), up_bias)
            if up_bias is not None or not isinstance(activation, str):
                hidden = torch.where(is_routed[:, None], hidden, 0.0)
            if isinstance(activation, str):
                hidden = _SharedActivation.apply(hidden, sorted_shares, activation, gated)
            else:
                hidden = activation(hidden)
                hidden = (hidden * sorted_shares[:, None]).to(x.dtype)
            if down_bias is None:
                return _Contract.apply(hidden, down, *routing, out_dtype)
            totals = ((chosen[..., None] == numbers[:count]) * shares[..., None]).sum(1)
            return _Contract.apply(hidden, down, *routing, torch.float32).addmm(totals, down_bias.float()).to(out_dtype)
