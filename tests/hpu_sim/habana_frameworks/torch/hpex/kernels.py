"""FusedSDPA. It refuses what the real one refuses, and also what Intel leaves undefined or untested."""

import math

import torch

from tests.hpu_sim.log import note
from tests.hpu_sim.tensors import on_card, on_host

_WHOLLY_MASKED = -1e8


def _require(condition, rule):
    if not condition:
        raise AssertionError(f"FusedSDPA: {rule}")


def _check_tensors(q, k, v):
    _require(all(x.device.type == "hpu" for x in (q, k, v)), "tensors must be on the hpu")
    _require(q.dtype == k.dtype == v.dtype and q.dtype in (torch.float32, torch.bfloat16), "float32 or bfloat16 only")
    _require(q.ndim == k.ndim == v.ndim == 4, "inputs are [B, H, T, D]")
    _require(k.shape[:3] == v.shape[:3] and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3]), "shapes disagree")
    _require(q.shape[1] % k.shape[1] == 0, "key heads must divide query heads")


def _check_mask(mask, q, k):
    batch, heads, q_len, _ = q.shape
    layouts = [(batch, *middle, k.shape[2]) for middle in ((1, 1), (1, q_len), (heads, q_len))]
    _require(mask.device.type == "hpu", "the mask must be on the hpu")
    _require(mask.shape in layouts, f"the mask's shape must be one of {layouts}")
    _require(mask.dtype == q.dtype, "the mask must be additive, in the dtype of q")
    _require(not mask.requires_grad, "the mask gets no gradient")
    _require(on_host(mask).isfinite().all(), "the mask must be finite")
    _require((on_host(mask) > _WHOLLY_MASKED).any(dim=-1).all(), "a wholly masked row is undefined")


class FusedSDPA(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx,
        q,
        k,
        v,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        softmax_mode="None",
        recompute_mode=None,
        valid_seq_len=None,
        seq_padding_type="left",
        /,
    ):
        _check_tensors(q, k, v)
        _require(type(dropout_p) is float and 0 <= dropout_p < 1, "dropout_p must be a float in [0, 1)")
        _require(type(is_causal) is bool, "is_causal must be a bool")
        _require(scale is None or type(scale) is float, "scale must be a float")
        _require(isinstance(softmax_mode, str) and softmax_mode.lower() == "none", 'only softmax_mode "None" is exact')
        _require(recompute_mode is None or type(recompute_mode) is bool, "recompute_mode must be None or a bool")
        _require(valid_seq_len is None, "valid_seq_len leaves padded positions undefined")
        _require(seq_padding_type in ("left", "right"), 'seq_padding_type must be "left" or "right"')
        if attn_mask is not None:
            _require(not is_causal, "is_causal does not combine with a mask")
            _check_mask(attn_mask, q, k)
        note("FusedSDPA", (q.shape, k.shape, v.shape, getattr(attn_mask, "shape", None), is_causal))

        ctx.save_for_backward(q, k, v, attn_mask)
        kept = torch.nn.functional.dropout(torch.ones(*q.shape[:3], k.shape[2]), dropout_p)
        ctx.options = is_causal, q.shape[3] ** -0.5 if scale is None else scale, kept
        return on_card(_attend(on_host(q), on_host(k), on_host(v), attn_mask, *ctx.options))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, d_out):
        *inputs, mask = ctx.saved_tensors
        with torch.enable_grad():
            leaves = [on_host(x).detach().requires_grad_() for x in inputs]
            out = _attend(*leaves, mask, *ctx.options)
        return *map(on_card, torch.autograd.grad(out, leaves, on_host(d_out))), *[None] * 8


def _attend(q, k, v, mask, is_causal, scale, kept):
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q.float() @ k.mT * scale
    if mask is not None:
        scores = scores + on_host(mask)
    if is_causal:  # From the top left, whatever the lengths.
        scores = scores + torch.full(scores.shape[2:], -math.inf).triu(1)
    return (scores.softmax(dim=-1) * kept @ v).to(q.dtype)


class RotaryPosEmbeddingHelperV1:
    @staticmethod
    def apply(x, cos, sin, offset, /):
        assert all(it.device.type == "hpu" for it in (x, cos, sin)), "rotary: tensors must be on the hpu"
        assert x.dtype == cos.dtype == sin.dtype in (torch.float32, torch.bfloat16), "rotary: one dtype for all"
        assert cos.shape == sin.shape == (len(x), 1, x.shape[-1]), "rotary: [N, H, D] with [N, 1, D]"
        assert (x.ndim, offset) == (3, 0), "rotary: one row of the tables for each token"
        assert not any(table.requires_grad for table in (cos, sin)), "rotary: the tables get no gradient"
        note("RotaryPosEmbedding", (x.shape, x.dtype))
        low, high = x.float().chunk(2, dim=-1)
        return (x.float() * cos + torch.cat([-high, low], dim=-1) * sin).to(x.dtype)
