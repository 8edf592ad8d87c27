"""From the kind of a call to its compiled kernels. A plan is made once and holds nothing that varies with length."""

import functools
import math
from typing import NamedTuple

import torch

from ..launching import Card, Launcher, card_of
from .key_kernel import key_block_kernel
from .query_kernels import merge_splits_kernel, query_block_kernel
from .spec import Spec
from .tuning import Pass, Workload, tiling


class Kind(NamedTuple):
    """All that tells one compiled kernel from another. An absent tensor has the dtype None."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    group: int
    tf32: bool
    causal: bool
    window: bool
    key_mask: bool
    softcap: bool
    dropout: bool
    cu_seqlens_dtype: torch.dtype | None
    sinks_dtype: torch.dtype | None
    bias_dtype: torch.dtype | None
    bias_per_query: bool
    bias_per_key: bool


class Step(NamedTuple):
    spec: Spec
    launch: Launcher


class Plan(NamedTuple):
    card: Card
    forward: Step
    decode: Step
    merge_splits: Launcher
    d_q: Step
    d_kv: Step
    d_kv_and_bias: Step


def _precision(kind: Kind) -> str:
    if kind.dtype != torch.float32 or kind.tf32:
        return "tf32"  # Half precision ignores it.
    # Three TF32 products carry float32's precision on the matrix units. They hold each operand twice, for which the
    # widest heads leave no room in shared memory.
    return "tf32x3" if max(kind.head_dim, kind.value_dim) <= 128 else "ieee"


@functools.cache
def plan_for(fields: tuple) -> Plan:
    """`fields` are those of `Kind`, as a plain tuple, which is quicker to build."""
    kind = Kind(*fields)
    card = card_of(kind.device)
    item_bytes = kind.dtype.itemsize
    block_d, block_dv = (max(16, 1 << (dim - 1).bit_length()) for dim in (kind.head_dim, kind.value_dim))
    shared = Spec(
        head_dim=kind.head_dim,
        value_dim=kind.value_dim,
        block_d=block_d,
        block_dv=block_dv,
        align=math.gcd(kind.head_dim, kind.value_dim, 16 // item_bytes),
        group=kind.group,
        precision=_precision(kind),
        causal=kind.causal,
        window=kind.window,
        key_mask=kind.key_mask,
        packed=kind.cu_seqlens_dtype is not None,
        softcap=kind.softcap,
        sinks=kind.sinks_dtype is not None,
        bias=kind.bias_dtype is not None,
        bias_per_query=kind.bias_per_query,
        bias_per_key=kind.bias_per_key,
        dropout=kind.dropout,
        row_stats=2 if kind.bias_dtype is None else 4,
    )
    workload: Workload = "ragged" if shared.key_mask or shared.packed else "plain"
    if shared.bias or shared.dropout or shared.softcap:
        workload = "heavy"
    tiles_for = functools.partial(tiling, card, width=max(block_d, block_dv), item_bytes=item_bytes, workload=workload)

    def step(kernel_pass: Pass) -> Step:
        tiles = tiles_for(kernel_pass)
        spec = shared._replace(
            block_m=tiles.block_m,
            block_n=tiles.block_n,
            stat_block=tiles_for("d_q").block_m if kernel_pass == "d_kv" else 0,
            tma=tiles.tma and shared.align * item_bytes == 16,
            decode=kernel_pass == "decode",
        )
        options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
        if tiles.registers is not None:
            options["maxnreg"] = tiles.registers
        function = key_block_kernel if kernel_pass == "d_kv" else query_block_kernel
        return Step(spec, Launcher(function, kind.device, **options))

    merge = Launcher(merge_splits_kernel, kind.device)
    return Plan(card, step("forward"), step("decode"), merge, step("d_q"), step("d_kv"), step("d_kv"))
