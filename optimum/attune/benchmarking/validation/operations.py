"""Each operation's results and gradients on a device, against its definition in float64 on the CPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ... import ops
from ...ops._layer_norm import layer_norm
from ...ops._linear_cross_entropy import linear_cross_entropy
from ...ops._rms_norm import rms_norm
from ...ops._rotary import RotaryStyle, rotary
from ...ops._token_log_probs import token_log_probs

TOKENS = 96


class Case(NamedTuple):
    function: Callable[..., Any]
    shapes: Sequence[tuple[int, ...]]  # of the random inputs, which get gradients
    options: dict[str, Any]
    decays: tuple[int, ...] = ()  # the inputs that are log decays


def _with_targets(function: Callable[..., Any], hidden: Tensor, weight: Tensor, **options: Any) -> Any:
    found = function(hidden / 8, weight, torch.arange(len(hidden), device=hidden.device) * 7, **options)
    return found if isinstance(found, Tensor) else found[:2]


def _rotary(q: Tensor, k: Tensor, **options: Any) -> Any:
    angles = torch.arange(TOKENS * 64.0).view(1, TOKENS, 64)
    return rotary(q, k, *(it.bfloat16().to(q) for it in (angles.cos(), angles.sin())), **options)


def _inference(*inputs: Tensor, **options: Any) -> Tensor:
    return ops.attention(*(x.detach() for x in inputs), **options)


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
    """`beta` is drawn as a log decay. Bringing it between 0 and 1 in this way rounds nothing."""
    return ops.gated_delta_rule(q, k, v, g, (-beta).clamp(max=1), use_qk_l2norm_in_kernel=True, **options)


def cases() -> dict[tuple[str, str], Case]:
    """By operation and feature."""
    heads, kv_heads, row = (2, TOKENS, 4, 64), (2, TOKENS, 2, 64), (1, TOKENS, 2, 64)
    qkv, stream, head = [heads, kv_heads, kv_heads], (2, TOKENS, 128), [(TOKENS, 64), (2**15, 64)]
    real, bounds = torch.arange(TOKENS) < torch.tensor([[TOKENS], [37]]), torch.tensor([0, 20, 21, TOKENS])
    causal, final, eps = {"causal": True}, {"output_final_state": True}, {"eps": 1e-5}
    return {
        ("attention", "causal"): Case(ops.attention, qkv, causal),
        ("attention", "right padding"): Case(ops.attention, qkv, causal | {"key_mask": real}),
        ("attention", "left padding"): Case(ops.attention, qkv, causal | {"key_mask": real.flip(1)}),
        ("attention", "encoder"): Case(ops.attention, qkv, {"key_mask": real}),
        ("attention", "packed"): Case(ops.attention, [row] * 3, causal | {"cu_seqlens": bounds}),
        ("attention", "window"): Case(ops.attention, qkv, causal | {"window": 20}),
        ("attention", "window, inference"): Case(_inference, qkv, causal | {"window": 20}),
        ("attention", "decode"): Case(_inference, [(2, 1, 4, 64), *qkv[1:]], {"key_mask": real}),
        ("wkv4", "padded"): Case(ops.wkv4, [stream, stream, (128,), (128,)], {"key_mask": real}, (2,)),
        ("wkv6", "state"): Case(ops.wkv6, [*[kv_heads] * 4, (2, 64)], final, (3,)),
        ("wkv6", "packed"): Case(ops.wkv6, [*[row] * 4, (2, 64)], {"cu_seqlens": bounds}, (3,)),
        ("gsa", "state"): Case(ops.gsa, [*qkv, *[(2, TOKENS, 2, 16)] * 2], final, (4,)),
        ("gated_delta_rule", "state"): Case(_delta_rule, [kv_heads, kv_heads, heads, *[heads[:3]] * 2], final, (3, 4)),
        ("rms_norm", "residual"): Case(rms_norm, [stream, (128,), stream], eps),
        ("rms_norm", "unit offset"): Case(rms_norm, [stream, (128,)], eps | {"unit_offset": True}),
        ("layer_norm", "residual"): Case(layer_norm, [stream, (128,), (128,), stream], eps),
        ("rotary", "halves"): Case(_rotary, [(2, 2, TOKENS, 64)] * 2, {}),
        ("rotary", "interleaved"): Case(_rotary, [(2, 2, TOKENS, 64)] * 2, {"style": RotaryStyle(interleaved=True)}),
        ("linear_cross_entropy", "plain"): Case(functools.partial(_with_targets, linear_cross_entropy), head, {}),
        ("token_log_probs", "entropy"): Case(
            functools.partial(_with_targets, token_log_probs), [head[0], (1000, 64)], {}
        ),
    }


def operation_results(
    case: Case, dtype: torch.dtype, device: torch.device, backend: str | None
) -> tuple[list[Tensor], list[Tensor]]:
    """The definition's and the backend's, on the CPU."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator) for shape in case.shapes]
    inputs = [(-(x - 2).exp() if at in case.decays else x).to(dtype) for at, x in enumerate(inputs)]
    found = _results(case, inputs, device, backend)
    return _results(case, [x.double() for x in inputs], torch.device("cpu"), "reference"), found


def _results(case: Case, inputs: list[Tensor], device: torch.device, backend: str | None) -> list[Tensor]:
    leaves = [x.detach().to(device).requires_grad_() for x in inputs]
    options = tree_map_only(Tensor, lambda x: x.to(device), case.options)
    results = [x for x in tree_leaves(case.function(*leaves, **options, backend=backend)) if x is not None]
    if results[0].requires_grad:
        seeds = [torch.arange(1.0, x.numel() + 1).square().cos().bfloat16().view(x.shape).to(x) for x in results]
        results += torch.autograd.grad(results, leaves, seeds)
    return [x.detach().cpu() for x in results]
