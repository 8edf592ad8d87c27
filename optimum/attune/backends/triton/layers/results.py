"""Room for each launcher's results, from its own arguments. Compilers take their shapes from here too."""

import functools

import torch
from torch import Tensor

dense_like = functools.partial(torch.empty_like, memory_format=torch.contiguous_format)  # Quicker than from a shape.


def empty_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, eps: float, kind: str, wide: bool
) -> list[Tensor]:
    """The output, then the sum if there is a residual."""
    dtype = x.dtype if residual is None else promoted(x.dtype, residual.dtype)
    out_dtype = torch.float32 if wide else promoted(dtype, weight.dtype) if kind == "rms" else dtype
    out = dense_like(x, dtype=out_dtype)
    return [out] if residual is None else [out, dense_like(x, dtype=dtype)]


def empty_norm_gradients(
    stream: Tensor, weight: Tensor, d_out: Tensor, d_stream: Tensor | None, eps: float, kind: str, sums: int
) -> list[Tensor]:
    """The input's, then as `[sums, width]` the weight's and the bias's."""
    d_x = dense_like(stream)
    return [d_x, weight.new_empty((sums, *weight.shape))] if sums else [d_x]


def empty_rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_dtype: torch.dtype, k_dtype: torch.dtype, transposed: bool,
    interleaved: bool, tables: str, token_axis: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if token_axis == 1:
        return dense_like(q, dtype=q_dtype), dense_like(k, dtype=k_dtype)
    return _token_major(q, q_dtype), _token_major(k, k_dtype)


def _token_major(x: Tensor, dtype: torch.dtype) -> Tensor:
    _, heads, tokens, dim = shape = x.shape
    return x.new_empty_strided(shape, (tokens * heads * dim, dim, heads * dim, 1), dtype=dtype)


def empty_glu(gate: Tensor, up: Tensor | None, activation: str, gated: bool) -> Tensor:
    return gate.new_empty(*gate.shape[:-1], gate.shape[-1] // 2) if gated and up is None else dense_like(gate)


def empty_glu_gradients(gate: Tensor, up: Tensor | None, d_out: Tensor, activation: str, gated: bool) -> list[Tensor]:
    return [dense_like(gate)] if up is None else [dense_like(gate), dense_like(gate)]


def promoted(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """`torch.promote_types` for the dtypes that have kernels, without its trip through the dispatcher."""
    return first if first == second else torch.float32
