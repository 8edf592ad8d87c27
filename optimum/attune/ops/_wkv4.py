"""RWKV-4's recurrence."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends import registry
from ..backends.base import EMPTY_MAX, RecurrentOperation, StatePart, state_dtype, wkv4_top
from ._recurrence_call import check_floats, checked_shape, checked_values, run
from ._recurrence_loop import State, over_tokens, zero_state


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
            Sums that are both zero hold no token, whatever `max` is, and get no gradient.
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
    options = {"key_mask": key_mask}
    return run(_WKV4, (k, v, w, u), (1, 1), initial_state, output_final_state, cu_seqlens, backend, options)


def _reference(
    k: Tensor, v: Tensor, w: Tensor, u: Tensor, *, initial_state: State | None, output_final_state: bool,
    cu_seqlens: Tensor | None, key_mask: Tensor | None,
) -> tuple[Tensor, State | None]:  # fmt: skip
    w, u = w.to(state_dtype(k.dtype)), u.to(state_dtype(k.dtype))

    def step(state: State, k: Tensor, v: Tensor, real: Tensor) -> tuple[Tensor, State]:
        numerator, denominator, top = state
        real = real > 0
        k, v = k.where(real, 0.0), v.where(real, 0.0)
        scale = torch.maximum(top, k + u).detach()  # It cancels.
        past, present = torch.exp(top - scale), torch.exp(k - scale + u)
        out = (past * numerator + present * v) / (past * denominator + present)
        next_top = torch.maximum(top + w, k)
        # In this order a small decay survives beside a large maximum.
        past, present = torch.exp(top - next_top + w), torch.exp(k - next_top)
        following = (past * numerator + present * v, past * denominator + present, next_top)
        return out.where(real, 0.0), tuple(new.where(real, old) for new, old in zip(following, state, strict=True))

    if initial_state is None:
        zeros = zero_state(k, cu_seqlens, k.shape[2])
        initial_state = (zeros, zeros, zeros + EMPTY_MAX)
    else:
        initial_state = (*initial_state[:2], wkv4_top(*initial_state))
    real = k.new_ones(k.shape[:2]) if key_mask is None else key_mask
    out, state = over_tokens(step, initial_state, (k, v, real[..., None]), v, cu_seqlens)
    return out, state if output_final_state else None


_WKV4 = registry.declare(
    RecurrentOperation(
        "wkv4",
        _reference,
        options=("key_mask",),
        state=(
            StatePart("initial_state's numerator", ("N", "C")),
            StatePart("initial_state's denominator", ("N", "C")),
            StatePart("initial_state's max", ("N", "C"), EMPTY_MAX),
        ),
        state_shapes=lambda k, v, w, u: (w.shape,) * 3,
        out_shape=lambda k, v, w, u: v.shape,
        decay=(2, "w"),
    )
)
