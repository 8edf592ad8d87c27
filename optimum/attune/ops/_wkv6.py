"""RWKV-6's recurrence."""

from torch import Tensor

from ..backends import registry
from ..backends.base import RecurrentOperation, StatePart, state_dtype
from ._recurrence_call import check_floats, checked_scale, checked_shape, checked_values, run
from ._recurrence_loop import State, over_tokens, zero_state


def wkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """RWKV-6's linear attention, differentiable in every float tensor and through the final state.

    Per head, `out_t = scale * r_t @ (S + outer(u * k_t, v_t))`, and then `S = exp(w_t)[:, None] * S + outer(k_t, v_t)`.

    Args:
        r: Receptances `[B, T, H, K]`, with any strides.
        k: Keys `[B, T, H, K]`.
        v: Values `[B, T, H, V]`.
        w: The logarithm of the decay `[B, T, H, K]`, from 0 to -inf, in any float dtype.
        u: The current token's bonus `[H, K]`, in any float dtype.
        scale: A Python float; `K ** -0.5` by default.
        initial_state: `[N, H, K, V]`; zeros by default.
        output_final_state: Whether to return the state after each sequence's last token.
        cu_seqlens: Integer `[N + 1]` boundaries of sequences packed along T. Needs `B == 1`. Without it, N is B.
        backend: A backend's name; it runs or raises. By default `use_backend`, `ATTUNE_BACKEND` or the fastest.

    Returns:
        `[B, T, H, V]` in the dtype of `r`, and the final state in float32 (float64 for float64 inputs) or None.
    """
    r, k, v = checked_values("rkv", r, k, v)
    batch, tokens, heads, key_dim = shape = checked_shape("r", r, ("B", "T", "H", "K"), (None, None, None, None))
    checked_shape("k", k, ("B", "T", "H", "K"), shape)
    value_dim = checked_shape("v", v, ("B", "T", "H", "V"), (batch, tokens, heads, None))[3]
    check_floats("w", w, r.device, ("B", "T", "H", "K"), shape)
    check_floats("u", u, r.device, ("H", "K"), (heads, key_dim))
    dims, options = (key_dim, value_dim), {"scale": checked_scale(scale, key_dim)}
    return run(_WKV6, (r, k, v, w, u), dims, initial_state, output_final_state, cu_seqlens, backend, options)


def _reference(
    r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, *, scale: float, initial_state: Tensor | None,
    output_final_state: bool, cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    bonus = u.to(state_dtype(r.dtype))[..., None]

    def step(state: State, r: Tensor, k: Tensor, v: Tensor, w: Tensor) -> tuple[Tensor, State]:
        (memory,) = state  # [B, H, K, V]
        token = k[..., None] * v[..., None, :]
        out = scale * (r[..., None] * (memory + bonus * token)).sum(dim=-2)
        return out, (w.exp()[..., None] * memory + token,)

    if initial_state is None:
        initial_state = zero_state(r, cu_seqlens, *k.shape[2:], v.shape[3])
    out, (state,) = over_tokens(step, (initial_state,), (r, k, v, w), v, cu_seqlens)
    return out, state if output_final_state else None


_WKV6 = registry.declare(
    RecurrentOperation(
        "wkv6",
        _reference,
        options=("scale",),
        state=(StatePart("initial_state", ("N", "H", "K", "V")),),
        state_shapes=lambda r, k, v, w, u: ((*u.shape, v.shape[3]),),
        out_shape=lambda r, k, v, w, u: v.shape,
        decay=(3, "w"),
    )
)
