"""The gated delta rule's normalisation of queries and keys, for the backends that do it apart."""

from torch import Tensor

from ..base import L2_NORM_EPS, state_dtype


def unit_rows(x: Tensor) -> Tensor:
    """In float32 at least."""
    x = x.to(state_dtype(x.dtype))
    return x * ((x * x).sum(dim=-1, keepdim=True) + L2_NORM_EPS).rsqrt()
