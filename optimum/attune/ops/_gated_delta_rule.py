"""The gated delta rule."""

import torch
from torch import Tensor

from ..backends import registry
from ..backends.base import L2_NORM_EPS, RecurrentOperation, StatePart
from ._recurrence_call import check_floats, checked_scale, checked_shape, checked_values, run
from ._recurrence_loop import State, over_tokens, zero_state


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Qwen3.5's linear attention, differentiable in every float tensor and through the final state.

    Per head, `S = exp(g_t) * S`, then `S = S + beta_t * outer(k_t, v_t - k_t @ S)`, and `out_t = scale * q_t @ S`.
    The state stays bounded while `beta_t * |k_t|^2` is at most 2.

    Args:
        q: Queries `[B, T, H, K]`, with any strides.
        k: Keys `[B, T, H, K]`.
        v: Values `[B, T, Hv, V]`, where `H` divides `Hv`. Neighbouring value heads share a query and a key.
        g: The logarithm of the decay `[B, T, Hv]`, from 0 to -inf, in any float dtype.
        beta: The strength of each update `[B, T, Hv]`, from 0 to 2, in any float dtype.
        scale: A Python float; `K ** -0.5` by default.
        initial_state: `[N, Hv, K, V]`; zeros by default.
        output_final_state: Whether to return the state after each sequence's last token.
        use_qk_l2norm_in_kernel: Whether each query and key `x` is first divided by `sqrt(|x|^2 + 1e-6)`.
        cu_seqlens: Integer `[N + 1]` boundaries of sequences packed along T. Needs `B == 1`. Without it, N is B.
        backend: A backend's name; it runs or raises. By default `use_backend`, `ATTUNE_BACKEND` or the fastest.

    Returns:
        `[B, T, Hv, V]` in the dtype of `q`, and the final state in float32 (float64 for float64 inputs) or None.
    """
    q, k, v = checked_values("qkv", q, k, v)
    batch, tokens, heads, key_dim = shape = checked_shape("q", q, ("B", "T", "H", "K"), (None, None, None, None))
    checked_shape("k", k, ("B", "T", "H", "K"), shape)
    _, _, value_heads, value_dim = checked_shape("v", v, ("B", "T", "Hv", "V"), (batch, tokens, None, None))
    if value_heads % heads:
        raise ValueError(f"v has {value_heads} heads, which the {heads} of q do not divide; the layout is [B, T, H, K]")
    check_floats("g", g, q.device, ("B", "T", "Hv"), (batch, tokens, value_heads))
    check_floats("beta", beta, q.device, ("B", "T", "Hv"), (batch, tokens, value_heads))
    if not isinstance(use_qk_l2norm_in_kernel, bool):
        raise TypeError(f"use_qk_l2norm_in_kernel must be True or False, got {type(use_qk_l2norm_in_kernel).__name__}")
    options = {"scale": checked_scale(scale, key_dim), "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
    inputs, dims = (q, k, v, g, beta), (key_dim, value_dim)
    return run(_GATED_DELTA_RULE, inputs, dims, initial_state, output_final_state, cu_seqlens, backend, options)


def _reference(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *, scale: float, use_qk_l2norm_in_kernel: bool,
    initial_state: Tensor | None, output_final_state: bool, cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    group = v.shape[2] // q.shape[2]

    def column(x: Tensor) -> Tensor:
        if use_qk_l2norm_in_kernel:
            x = x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + L2_NORM_EPS)
        return x.repeat_interleave(group, dim=1)[..., None]  # [B, Hv, K, 1]

    def step(state: State, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, State]:
        q, k = column(q), column(k)
        memory = state[0] * g.exp()[..., None, None]  # [B, Hv, K, V]
        error = v - (k * memory).sum(dim=-2)
        memory = memory + k * (beta[..., None] * error)[..., None, :]
        return scale * (q * memory).sum(dim=-2), (memory,)

    if initial_state is None:
        initial_state = zero_state(q, cu_seqlens, v.shape[2], k.shape[3], v.shape[3])
    out, (state,) = over_tokens(step, (initial_state,), (q, k, v, g, beta), v, cu_seqlens)
    return out, state if output_final_state else None


_GATED_DELTA_RULE = registry.declare(
    RecurrentOperation(
        "gated_delta_rule",
        _reference,
        options=("scale", "use_qk_l2norm_in_kernel"),
        state=(StatePart("initial_state", ("N", "Hv", "K", "V")),),
        state_shapes=lambda q, k, v, g, beta: ((v.shape[2], k.shape[3], v.shape[3]),),
        out_shape=lambda q, k, v, g, beta: v.shape,
        decay=(3, "g"),
    )
)
