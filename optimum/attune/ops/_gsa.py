"""Gated Slot Attention."""

from collections.abc import Sequence

from torch import Tensor

from ..backends import registry
from ..backends.base import RecurrentOperation, StatePart
from ._checks import FLOAT_DTYPES, check_tensor
from ._recurrence_call import check_floats, checked_scale, checked_shape, checked_values, run
from ._recurrence_loop import State, over_tokens, zero_state


def gsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    g: Tensor,
    *,
    scale: float | None = None,
    initial_state: Sequence[Tensor] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
    """Gated Slot Attention, differentiable in every float tensor and through the final state.

    Each of M slots decays by `exp(g_t)` and takes `s_t` of the token's key and value. The query attends to the slots.

    Args:
        q: Queries `[B, T, H, K]`, with any strides.
        k: Keys `[B, T, Hkv, K]`, where `Hkv` divides `H`.
        v: Values `[B, T, Hkv, V]`.
        s: How much each slot takes `[B, T, Hkv, M]`, usually `-expm1(g)`, in any float dtype.
        g: The logarithm of each slot's decay `[B, T, Hkv, M]`, from 0 to -inf, in any float dtype.
        scale: A Python float that multiplies the slots' scores; `K ** -0.5` by default.
        initial_state: The slots' keys `[N, Hkv, K, M]` and values `[N, Hkv, M, V]`; zeros by default.
        output_final_state: Whether to return the state after each sequence's last token.
        cu_seqlens: Integer `[N + 1]` boundaries of sequences packed along T. Needs `B == 1`. Without it, N is B.
        backend: A backend's name; it runs or raises. By default `use_backend`, `ATTUNE_BACKEND` or the fastest.

    Returns:
        `[B, T, H, V]` in the dtype of `q`, and the final state in float32 (float64 for float64 inputs) or None.
    """
    q, k, v = checked_values("qkv", q, k, v)
    batch, tokens, heads, key_dim = checked_shape("q", q, ("B", "T", "H", "K"), (None, None, None, None))
    kv_heads = checked_shape("k", k, ("B", "T", "Hkv", "K"), (batch, tokens, None, key_dim))[2]
    if heads % kv_heads:
        raise ValueError(f"k has {kv_heads} heads, which does not divide the {heads} of q; the layout is [B, T, H, K]")
    value_dim = checked_shape("v", v, ("B", "T", "Hkv", "V"), (batch, tokens, kv_heads, None))[3]
    check_tensor("s", s, FLOAT_DTYPES, q.device)
    slots = checked_shape("s", s, ("B", "T", "Hkv", "M"), (batch, tokens, kv_heads, None))[3]
    check_floats("g", g, q.device, ("B", "T", "Hkv", "M"), (batch, tokens, kv_heads, slots))
    dims, options = (key_dim, value_dim), {"scale": checked_scale(scale, key_dim)}
    return run(_GSA, (q, k, v, s, g), dims, initial_state, output_final_state, cu_seqlens, backend, options)


def _reference(
    q: Tensor, k: Tensor, v: Tensor, s: Tensor, g: Tensor, *, scale: float, initial_state: State | None,
    output_final_state: bool, cu_seqlens: Tensor | None,
) -> tuple[Tensor, State | None]:  # fmt: skip
    kv_heads, slots = s.shape[2:]
    group = q.shape[2] // kv_heads

    def step(state: State, q: Tensor, k: Tensor, v: Tensor, s: Tensor, g: Tensor) -> tuple[Tensor, State]:
        keys = state[0] * g.exp()[..., None, :] + k[..., None] * s[..., None, :]  # [B, Hkv, K, M]
        values = state[1] * g.exp()[..., None] + s[..., None] * v[..., None, :]  # [B, Hkv, M, V]
        weights = (scale * q.unflatten(1, (kv_heads, group)) @ keys).softmax(dim=-1)  # [B, Hkv, group, M]
        return (weights @ values).flatten(1, 2), (keys, values)

    if initial_state is None:
        keys = zero_state(q, cu_seqlens, kv_heads, k.shape[3], slots)
        initial_state = (keys, zero_state(q, cu_seqlens, kv_heads, slots, v.shape[3]))
    out, state = over_tokens(step, initial_state, (q, k, v, s, g), v.repeat_interleave(group, dim=2), cu_seqlens)
    return out, state if output_final_state else None


def _state_shapes(q: Tensor, k: Tensor, v: Tensor, s: Tensor, g: Tensor) -> tuple[tuple[int, ...], ...]:
    _, _, kv_heads, slots = s.shape
    return (kv_heads, k.shape[3], slots), (kv_heads, slots, v.shape[3])


_GSA = registry.declare(
    RecurrentOperation(
        "gsa",
        _reference,
        options=("scale",),
        state=(
            StatePart("initial_state's keys", ("N", "Hkv", "K", "M")),
            StatePart("initial_state's values", ("N", "Hkv", "M", "V")),
        ),
        state_shapes=_state_shapes,
        out_shape=lambda q, k, v, s, g: (*q.shape[:3], v.shape[3]),
        decay=(4, "g"),
    )
)
