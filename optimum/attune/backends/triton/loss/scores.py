"""Log-probability, entropy and their gradient for a chunk of logits [N, V], in place. A program has one row."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...base import Logits
from ..attention.scores import tanh
from ..launching import block_for, ceil_div, dense, kernel, launch
from .kernel import MAX_BLOCK


class Spec(NamedTuple):
    vocabulary: int
    stride: int  # Rows are padded to this, so that whole vectors are loaded and stored.
    block: int
    blocks: int
    softcap: bool
    warps: int
    stages: int = 1


@triton.jit
def _scores(p_row, BIAS, i_columns, scale, softcap, sharpness, SPEC: tl.constexpr):
    """The finished logits, and their slope."""
    b_scores = tl.load(p_row + i_columns, mask=i_columns < SPEC.stride, other=0.0).to(tl.float32)
    if BIAS is not None:
        b_scores += tl.load(BIAS + i_columns, mask=i_columns < SPEC.vocabulary, other=0.0).to(tl.float32)
    b_scores = tl.where(i_columns < SPEC.vocabulary, b_scores * scale, 0.0)
    b_slope = scale * sharpness
    if SPEC.softcap:
        b_tanh = tanh(b_scores / softcap)
        b_scores = softcap * b_tanh
        b_slope = b_slope * (1.0 - b_tanh * b_tanh)
    return b_scores * sharpness, b_slope


@kernel
def token_scores_kernel(
    LOGITS, BIAS, p_targets, FACTORS, RESULTS, rows: tl.int64, scale: tl.float32, softcap: tl.float32,
    sharpness: tl.float32, SPEC: tl.constexpr,
):  # fmt: skip
    """RESULTS is [4, rows] and FACTORS [2, rows]. Sums are taken around the running maximum, so none cancels."""
    i_row = tl.program_id(0).to(tl.int64)
    p_row, i_target = LOGITS + i_row * SPEC.stride, tl.load(p_targets + i_row)
    i_known = tl.minimum(tl.maximum(i_target, 0), SPEC.vocabulary - 1).to(tl.int32)
    b_picked, _ = _scores(p_row, BIAS, i_known + tl.arange(0, 1), scale, softcap, sharpness, SPEC)
    b_picked = tl.sum(b_picked, 0)

    b_max = tl.full([], -1.0e30, tl.float32)
    b_total = tl.full([], 0.0, tl.float32)
    b_moment = tl.full([], 0.0, tl.float32)
    b_sum = tl.full([], 0.0, tl.float32)
    b_earlier_ties = tl.full([], 0.0, tl.float32)
    for i_block in range(SPEC.blocks):
        i_columns = i_block * SPEC.block + tl.arange(0, SPEC.block)
        b_scores, _slope = _scores(p_row, BIAS, i_columns, scale, softcap, sharpness, SPEC)
        b_sum += tl.sum(b_scores, 0)
        b_scores = tl.where(i_columns < SPEC.vocabulary, b_scores, -1.0e30)
        b_new_max = tl.maximum(b_max, tl.max(b_scores, 0))
        b_shares, b_decay = tl.exp(b_scores - b_new_max), tl.exp(b_max - b_new_max)
        b_moment = (b_moment + (b_max - b_new_max) * b_total) * b_decay + tl.sum(b_shares * (b_scores - b_new_max), 0)
        b_total = b_total * b_decay + tl.sum(b_shares, 0)
        b_earlier_ties += tl.sum(tl.where(i_columns < i_known, tl.where(b_scores == b_picked, 1.0, 0.0), 0.0), 0)
        b_max = b_new_max
    b_log_total = tl.log(b_total)
    b_entropy = b_log_total - b_moment / b_total
    tl.store(RESULTS + i_row, tl.where(i_known == i_target, b_picked - b_max - b_log_total, float("nan")))
    tl.store(RESULTS + rows + i_row, b_entropy)
    tl.store(RESULTS + 2 * rows + i_row, b_sum / SPEC.vocabulary)
    tl.store(RESULTS + 3 * rows + i_row, tl.where(b_picked == b_max, tl.where(b_earlier_ties == 0, 1.0, 0.0), 0.0))

    if FACTORS is not None:
        b_of_picked, b_of_entropy = tl.load(FACTORS + i_row), tl.load(FACTORS + rows + i_row)
        tl.debug_barrier()  # Every thread has read the target's logit before one overwrites it.
        for i_block in range(SPEC.blocks):
            # Backwards, since the row's end is the likeliest to be still in the cache.
            i_places = (SPEC.blocks - 1 - i_block) * SPEC.block + tl.arange(0, SPEC.block)
            b_finished, b_slope = _scores(p_row, BIAS, i_places, scale, softcap, sharpness, SPEC)
            b_log_shares = b_finished - b_max - b_log_total
            b_gradient = tl.exp(b_log_shares) * (-b_of_picked - b_of_entropy * (b_log_shares + b_entropy))
            b_gradient += tl.where(i_places == i_known, b_of_picked, 0.0)
            tl.store(p_row + i_places, b_gradient * b_slope, mask=i_places < SPEC.stride)


def score_tokens(logits: Tensor, bias: Tensor | None, targets: Tensor, factors: Tensor | None, form: Logits) -> Tensor:
    rows, vocabulary = logits.shape
    block = block_for(vocabulary, MAX_BLOCK)
    spec = Spec(
        vocabulary, logits.stride(0), block, ceil_div(vocabulary, block), form.softcap is not None, max(1, block // 512)
    )
    results = logits.new_empty(4, rows, dtype=torch.float32)
    tensors = (
        logits,
        None if bias is None else dense(bias),
        targets,
        None if factors is None else dense(factors),
        results,
    )
    launch(token_scores_kernel, rows, spec, tensors, rows, form.scale, form.softcap or 1.0, 1 / form.temperature)
    return results
