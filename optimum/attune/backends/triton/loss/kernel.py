"""Softmax, loss and gradient for a chunk of logits [N, V], in place. A program has one row, and reads it twice."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...kernels.loss_chunks import Scoring
from ..attention.scores import tanh
from ..launching import block_for, ceil_div, kernel, launch

MAX_BLOCK = 8192  # Two programs fit on a multiprocessor, so one computes while the other loads.


class Spec(NamedTuple):
    vocabulary: int
    stride: int  # Rows are padded to this, so that whole vectors are loaded and stored.
    block: int
    blocks: int
    softcap: bool
    gradient: bool
    warps: int
    stages: int = 1


@triton.jit
def _scores(b_logits, softcap, SPEC: tl.constexpr):
    b_scores = b_logits.to(tl.float32)
    if SPEC.softcap:
        b_scores = softcap * tanh(b_scores / softcap)
    return b_scores


@triton.jit
def _load_scores(p_row, i_columns, softcap, SPEC: tl.constexpr):
    b_scores = _scores(tl.load(p_row + i_columns, mask=i_columns < SPEC.stride, other=0.0), softcap, SPEC)
    return tl.where(i_columns < SPEC.vocabulary, b_scores, float("-inf"))


@kernel
def loss_kernel(
    LOGITS, p_targets, p_losses, ignore_index: tl.int64, softcap: tl.float32, gain: tl.float32, SPEC: tl.constexpr
):
    i_row = tl.program_id(0).to(tl.int64)
    p_row = LOGITS + i_row * SPEC.stride
    i_target = tl.load(p_targets + i_row)
    m_known = (i_target >= 0) & (i_target < SPEC.vocabulary)
    b_picked = _scores(tl.load(p_row + tl.where(m_known, i_target, 0)), softcap, SPEC)

    b_max = tl.full([], -3.0e38, tl.float32)
    b_total = tl.full([], 0.0, tl.float32)
    for i_block in range(SPEC.blocks):
        b_scores = _load_scores(p_row, i_block * SPEC.block + tl.arange(0, SPEC.block), softcap, SPEC)
        b_new_max = tl.maximum(b_max, tl.max(b_scores, 0))
        b_total = b_total * tl.exp(b_max - b_new_max) + tl.sum(tl.exp(b_scores - b_new_max), 0)
        b_max = b_new_max
    b_loss = tl.where(m_known, tl.log(b_total) + (b_max - b_picked), float("nan"))
    tl.store(p_losses + i_row, tl.where(i_target == ignore_index, 0.0, b_loss))

    if SPEC.gradient:
        b_gain = tl.where(i_target == ignore_index, 0.0, gain)
        b_share = b_gain / b_total
        i_hit = i_target.to(tl.int32)
        tl.debug_barrier()  # Every thread has read the target's logit before one overwrites it.
        for i_block in range(SPEC.blocks):
            # Backwards, since the row's end is the likeliest to be still in the cache.
            i_columns = (SPEC.blocks - 1 - i_block) * SPEC.block + tl.arange(0, SPEC.block)
            b_scores = _load_scores(p_row, i_columns, softcap, SPEC)
            b_gradient = tl.exp(b_scores - b_max) * b_share - tl.where(i_columns == i_hit, b_gain, 0.0)
            if SPEC.softcap:
                b_tanh = tl.where(i_columns < SPEC.vocabulary, b_scores / softcap, 0.0)
                b_gradient *= 1.0 - b_tanh * b_tanh
            tl.store(p_row + i_columns, b_gradient, mask=i_columns < SPEC.stride)


def score_rows(logits: Tensor, targets: Tensor, losses: Tensor, scoring: Scoring) -> None:
    rows, vocabulary = logits.shape
    block = block_for(vocabulary, MAX_BLOCK)
    features = (scoring.softcap is not None, scoring.gain is not None)
    spec = Spec(vocabulary, logits.stride(0), block, ceil_div(vocabulary, block), *features, warps=max(1, block // 512))
    scalars = (scoring.ignore_index, scoring.softcap or 1.0, scoring.gain or 1.0)
    launch(loss_kernel, rows, spec, (logits, targets, losses), *scalars)
