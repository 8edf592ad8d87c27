"""FusedSDPA and the rotary embedding. They refuse what the real ones refuse, and what Intel leaves undefined."""

import math
import os

import torch

from tests.hpu_sim.log import note_mask
from tests.hpu_sim.tensors import fused, on_host

_WHOLLY_MASKED = -1e8
WINDOW_EDGE = 1  # Whether a key at the window's full distance is seen. Intel does not say, so tests try both.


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


class FusedSDPA:
    """With the arguments of the releases that have a window, and the first one's rules for the others."""

    @staticmethod
    def forward(
        ctx, q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, softmax_mode="None",
        recompute_mode=None, valid_seq_len=None, seq_padding_type="left", return_dropout_mask=False,
        return_attn_probs=False, window_size=(-1, -1), /,
    ):  # fmt: skip
        _check_tensors(q, k, v)
        _require(type(dropout_p) is float and 0 <= dropout_p < 1, "dropout_p must be a float in [0, 1)")
        _require(type(is_causal) is bool, "is_causal must be a bool")
        _require(scale is None or type(scale) is float, "scale must be a float")
        _require(isinstance(softmax_mode, str) and softmax_mode.lower() == "none", 'only softmax_mode "None" is exact')
        _require(recompute_mode is None or type(recompute_mode) is bool, "recompute_mode must be None or a bool")
        _require(seq_padding_type in ("left", "right"), 'seq_padding_type must be "left" or "right"')
        _require(not return_dropout_mask and not return_attn_probs, "only the output is simulated")
        trains = q.requires_grad or k.requires_grad or v.requires_grad
        if attn_mask is not None:
            _require(not is_causal, "is_causal does not combine with a mask")
            _check_mask(attn_mask, q, k)
            note_mask(attn_mask)
        if valid_seq_len is not None:
            _require(is_causal and not trains, "valid_seq_len is for causal inference")
        if window_size != (-1, -1):
            _require(is_causal and window_size[1] == 0, "a window is causal")
            _require(recompute_mode and not trains, "only the recomputing forward pass takes a window")
        # Without this switch the window is passed over.
        has_window = window_size[0] >= 0 and os.environ.get("PT_HPU_SDPA_QKV_SLICE_MODE_FWD") == "1"
        reach = window_size[0] + WINDOW_EDGE if has_window else None
        scale = q.shape[3] ** -0.5 if scale is None else scale
        kept = torch.nn.functional.dropout(torch.ones(*q.shape[:3], k.shape[2]), dropout_p) if dropout_p else 1.0

        def attend(q, k, v, mask, lengths):
            hidden = _hidden_keys(q.shape[2], k.shape[2], is_causal, reach)
            if lengths is None:
                return _attend(q, k, v, mask, hidden, scale, kept)
            padded = torch.arange(k.shape[2]) >= lengths.view(-1, 1, 1, 1)
            padded = padded.flip(3) if seq_padding_type == "left" else padded
            return _attend(q, k, v, mask, hidden | padded, scale, kept).masked_fill(padded.mT, math.nan)  # undefined

        return fused("FusedSDPA", attend, q, k, v, attn_mask, valid_seq_len)

    @classmethod
    def apply(cls, *arguments):
        return cls.forward(None, *arguments)


def _hidden_keys(q_len, k_len, is_causal, reach):
    behind = torch.arange(q_len)[:, None] - torch.arange(k_len)  # From the top left, whatever the lengths.
    return ((behind < 0) & is_causal) | (behind >= (reach or q_len))


def _attend(q, k, v, mask, hidden, scale, kept):
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q.float() @ k.mT * scale
    scores = (scores if mask is None else scores + mask).masked_fill(hidden, -math.inf)
    return (scores.softmax(dim=-1) * kept @ v).to(q.dtype)


class RotaryPosEmbeddingHelperV1:
    @staticmethod
    def apply(x, cos, sin, offset, /):
        assert all(it.device.type == "hpu" for it in (x, cos, sin)), "rotary: tensors must be on the hpu"
        assert x.dtype == cos.dtype == sin.dtype != torch.float64, "rotary: one dtype for all"
        assert cos.shape == sin.shape == (len(x), 1, x.shape[-1]), "rotary: [N, H, D] with [N, 1, D]"
        assert (x.ndim, offset) == (3, 0), "rotary: one row of the tables for each token"
        assert not any(table.requires_grad for table in (cos, sin)), "rotary: the tables get no gradient"
        return fused("RotaryPosEmbedding", _turn, x, cos, sin)


def _turn(x, cos, sin):
    low, high = x.float().chunk(2, dim=-1)
    return (x.float() * cos + torch.cat([-high, low], dim=-1) * sin).to(x.dtype)
