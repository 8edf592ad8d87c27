"""The recurrences of RWKV-4, RWKV-6 and Gated Slot Attention."""

from collections.abc import Sequence

from torch import Tensor

from ._checks import FLOAT_DTYPES, check_tensor
from ._recurrence_call import check_floats, checked_scale, checked_shape, checked_values, run


def wkv4(
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    *,
    initial_state: Sequence[Tensor] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    key_mask: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor] | None]:
    """RWKV-4's average of values, differentiable in every float tensor and through the final state.

    At token t, an earlier token j weighs `exp(k_j + (t - 1 - j) * w)` and t itself `exp(k_t + u)`.

    Args:
        k: Keys `[B, T, C]`, with any strides.
        v: Values `[B, T, C]`.
        w: The logarithm of the decay `[C]`, from 0 to -inf. For transformers' parameter it is `-exp(time_decay)`.
        u: The current token's bonus `[C]`.
        initial_state: `(numerator, denominator, max)`, each `[N, C]`; the sums are scaled by `exp(-max)`.
        output_final_state: Whether to return the state after each sequence's last token.
        cu_seqlens: Integer `[N + 1]` boundaries of sequences packed along T. Needs `B == 1`. Without it, N is B.
        key_mask: Bool `[B, T]`, True for real tokens. Any other leaves the state as it is and gives zeros.
        backend: A backend's name; it runs or raises. By default `use_backend`, `ATTUNE_BACKEND` or the fastest.

    Returns:
        `[B, T, C]` in the dtype of `k`, and the final state in float32 (float64 for float64 keys) or None.
    """
    k, v = checked_values("kv", k, v)
    shape, device = checked_shape("k", k, ("B", "T", "C"), (None, None, None)), k.device
    checked_shape("v", v, ("B", "T", "C"), shape)
    channels = (shape[2],)
    check_floats("w", w, device, ("C",), channels)
    check_floats("u", u, device, ("C",), channels)
    state = (
        ("initial_state's numerator", ("N", "C"), channels),
        ("initial_state's denominator", ("N", "C"), channels),
        ("initial_state's max", ("N", "C"), channels),
    )
    options = {"key_mask": key_mask}
    return run("wkv4", (k, v, w, u), (1, 1), state, initial_state, output_final_state, cu_seqlens, backend, options)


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
    state = (("initial_state", ("N", "H", "K", "V"), (heads, key_dim, value_dim)),)
    dims, options = (key_dim, value_dim), {"scale": checked_scale(scale, key_dim)}
    return run("wkv6", (r, k, v, w, u), dims, state, initial_state, output_final_state, cu_seqlens, backend, options)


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
    state = (
        ("initial_state's keys", ("N", "Hkv", "K", "M"), (kv_heads, key_dim, slots)),
        ("initial_state's values", ("N", "Hkv", "M", "V"), (kv_heads, slots, value_dim)),
    )
    dims, options = (key_dim, value_dim), {"scale": checked_scale(scale, key_dim)}
    return run("gsa", (q, k, v, s, g), dims, state, initial_state, output_final_state, cu_seqlens, backend, options)
