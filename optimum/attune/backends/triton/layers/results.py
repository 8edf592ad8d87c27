"""Room for each launcher's results, from its own arguments. Compilers take their shapes from here too."""

import torch
from torch import Tensor


def empty_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, eps: float, kind: str, wide: bool
) -> list[Tensor]:
    """The output, then the sum if there is a residual."""
    shape, dtype = x.shape, x.dtype if residual is None else promoted(x.dtype, residual.dtype)
    out_dtype = torch.float32 if wide else promoted(dtype, weight.dtype) if kind == "rms" else dtype
    out = x.new_empty(shape, dtype=out_dtype)
    return [out] if residual is None else [out, x.new_empty(shape, dtype=dtype)]


def empty_norm_gradients(
    stream: Tensor, weight: Tensor, d_out: Tensor, d_stream: Tensor | None, eps: float, kind: str, sums: int
) -> list[Tensor]:
    """The input's, then as `[sums, width]` the weight's and the bias's."""
    d_x = stream.new_empty(stream.shape)
    return [d_x, weight.new_empty((sums, *weight.shape))] if sums else [d_x]


def empty_rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_dtype: torch.dtype, k_dtype: torch.dtype, *style: object
) -> tuple[Tensor, Tensor]:
    return _token_major(q, q_dtype), _token_major(k, k_dtype)


def _token_major(x: Tensor, dtype: torch.dtype) -> Tensor:
    _, heads, tokens, dim = shape = x.shape
    return x.new_empty_strided(shape, (tokens * heads * dim, dim, heads * dim, 1), dtype=dtype)


def empty_glu(gate: Tensor, up: Tensor | None, activation: str, gated: bool) -> Tensor:
    shape = gate.shape
    return gate.new_empty((*shape[:-1], shape[-1] // 2) if gated and up is None else shape)


def empty_glu_gradients(gate: Tensor, up: Tensor | None, d_out: Tensor, activation: str, gated: bool) -> list[Tensor]:
    shape = gate.shape
    return [gate.new_empty(shape)] if up is None else [gate.new_empty(shape), gate.new_empty(shape)]


def promoted(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """`torch.promote_types` for the dtypes that have kernels, without its trip through the dispatcher."""
    return first if first == second else torch.float32
