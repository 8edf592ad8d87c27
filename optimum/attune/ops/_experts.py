"""A layer of experts: each token goes through the feed-forward networks that its router chose."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ..backends import registry
from ..backends.base import Operation
from ._checks import FLOAT_DTYPES, autocast_is_on, check_tensor
from ._glu import ACTIVATIONS, glu
from ._layer_call import backend_for, widened

Activation = str | Callable[[Tensor], Tensor]


def experts(
    x: Tensor, chosen: Tensor, shares: Tensor, up: Tensor, down: Tensor, up_bias: Tensor | None = None,
    down_bias: Tensor | None = None, *, activation: Activation, gated: bool = True, backend: str | None = None,
) -> Tensor:  # fmt: skip
    """The sum over each token's experts e of its share times `down[e] @ activation(up[e] @ x)`, in the dtype of `x`.

    Args:
        x: `[N, H]`.
        chosen: Integers `[N, K]`, from 0. One of E or more chooses no expert.
        shares: `[N, K]`.
        up: `[E, I, H]`, or if it is `gated` `[E, 2I, H]`. Under autocast the products are cast as a linear layer's.
        down: `[E, H, I]`.
        up_bias: `[E, I]` or `[E, 2I]`.
        down_bias: `[E, H]`.
        activation: One of `glu`'s, whose gate comes first, or any function of each token's whole result of `up`.
        gated: Whether `up` holds a gate too.
        backend: The backend's name; None chooses one.
    """
    check_tensor("x", x, FLOAT_DTYPES)
    check_tensor("chosen", chosen, (torch.int64, torch.int32), x.device)
    given = {"shares": shares, "up": up, "down": down, "up_bias": up_bias, "down_bias": down_bias}
    for name, it in given.items():
        if it is not None or not name.endswith("bias"):
            check_tensor(name, it, FLOAT_DTYPES, x.device)
    if x.ndim != 2 or down.ndim != 3 or chosen.ndim != 2 or len(chosen) != len(x):
        shapes = ", ".join(str(list(it.shape)) for it in (x, chosen, down))
        raise ValueError(f"x, chosen and down must have shapes [N, H], [N, K] and [E, H, I], got {shapes}")
    (count, _, inner), width = down.shape, x.shape[1]
    wide = 2 * inner if gated else inner
    expected = (chosen.shape, (count, wide, width), (count, width, inner), (count, wide), (count, width))
    for (name, it), shape in zip(given.items(), expected, strict=True):
        if it is not None and it.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, got {list(it.shape)}")
    if isinstance(activation, str) and activation not in ACTIVATIONS:
        raise ValueError(f"activation must be a function or one of {', '.join(ACTIVATIONS)}, got {activation!r}")

    narrows = autocast_is_on(x.device.type) and up.dtype != torch.float64
    dtype = torch.get_autocast_dtype(x.device.type) if narrows else up.dtype
    narrow, *parameters = (None if it is None else it.to(dtype) for it in (x, up, down, up_bias, down_bias))
    method = backend_for("experts", x if chosen.numel() else chosen, dtype, backend).experts
    return method(narrow, chosen, shares, *parameters, activation=activation, gated=gated, out_dtype=x.dtype)


def _reference(
    x: Tensor, chosen: Tensor, shares: Tensor, up: Tensor, down: Tensor, up_bias: Tensor | None,
    down_bias: Tensor | None, *, activation: Activation, gated: bool, out_dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    out = widened(torch.zeros_like(x))
    for expert in range(len(up)):
        tokens, places = (chosen == expert).nonzero(as_tuple=True)
        hidden = functional.linear(x[tokens], up[expert], None if up_bias is None else up_bias[expert])
        if isinstance(activation, str):
            hidden = glu(hidden, activation=activation, gated=gated, backend="reference")
        else:
            hidden = activation(hidden)
        result = functional.linear(hidden, down[expert], None if down_bias is None else down_bias[expert])
        out = out.index_add(0, tokens, (widened(result) * shares[tokens, places, None]).to(out.dtype))
    return out.to(out_dtype)


registry.declare(Operation("experts", _reference))
