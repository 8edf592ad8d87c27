"""The sums of the columns of X [rows, width], in a fixed order. torch's take several times the time of reading X."""

import functools
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..launching import ceil_div, dense, kernel, launch

ROWS_IN_ONE_LAUNCH = 1024
SHARE = 256  # rows for each program, if there are more


class Spec(NamedTuple):
    width: int
    columns: int
    rows: int  # in a tile
    warps: int = 4
    stages: int = 1


@kernel
def column_sums_kernel(X, OUT, row_count: tl.int32, share: tl.int32, SPEC: tl.constexpr):
    """OUT [shares, width] gets the sums of each `share` rows."""
    ROWS: tl.constexpr = SPEC.rows
    COLUMNS: tl.constexpr = SPEC.columns
    BLOCKS: tl.constexpr = (SPEC.width + COLUMNS - 1) // COLUMNS
    number = tl.program_id(0) // BLOCKS
    columns = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    end, total = tl.minimum(row_count, (number + 1) * share), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(number * share, end, ROWS):
        rows = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside = (rows < end) & (columns < SPEC.width)[None, :]
        total += tl.load(X + rows * SPEC.width + columns[None, :], mask=inside, other=0.0).to(tl.float32)
    tl.store(OUT + number * SPEC.width + columns, tl.sum(total, 0).to(OUT.dtype.element_ty), mask=columns < SPEC.width)


@functools.cache
def _spec(width: int, is_last: bool) -> Spec:
    return Spec(width, 16, 512) if is_last else Spec(width, 64, 128)


@functools.cache
def _compile_for_any_rows(width: int, dtype: torch.dtype, device: torch.device) -> None:
    for rows in (1, ROWS_IN_ONE_LAUNCH + 1):
        column_sums(torch.zeros(rows, width, dtype=dtype, device=device), dtype)


def bias_gradient(d_out: Tensor) -> Tensor:
    """Two launches from Python take longer than torch's one kernel, except in a graph."""
    if d_out.is_cuda:
        _compile_for_any_rows(d_out.shape[1], d_out.dtype, d_out.device)  # Else the step that records would stall.
        if torch.cuda.is_current_stream_capturing():
            return column_sums(d_out, d_out.dtype)
    return d_out.sum(0)


def column_sums(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Over the first axis."""
    rows, shape, x = x.shape[0], x.shape[1:], dense(x)
    is_last = rows <= ROWS_IN_ONE_LAUNCH
    spec, shares = _spec(shape.numel(), is_last), 1 if is_last else ceil_div(rows, SHARE)
    out = x.new_empty(*shape, dtype=dtype) if is_last else x.new_empty(shares, *shape, dtype=torch.float32)
    launch(
        column_sums_kernel,
        shares * ceil_div(spec.width, spec.columns),
        spec,
        (x, out),
        rows,
        rows if is_last else SHARE,
    )
    return out if is_last else column_sums(out, dtype)
