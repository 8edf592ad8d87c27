"""Cross-entropy on a linear head, without the matrix of logits."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import registry
from ..backends.base import Operation
from ._checks import FLOAT_DTYPES, autocast_is_on, check_tensor, finite_float, is_transformed, without_autocast

_BIAS_WIDTH = 8


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    low_rank: Sequence[tuple[Tensor, Tensor]] = (),
    ignore_index: int = -100,
    softcap: float | None = None,
    divisor: Tensor | float | None = None,
    most_scored: Callable[[], int | None] | None = None,
    backend: str | None = None,
) -> Tensor:
    """The cross-entropy of `hidden @ weight.T`, summed over tokens and divided: a float32 scalar, or a float64 one.

    Args:
        hidden: `[N, H]`.
        weight: `[V, H]`. Under autocast both are cast as for a linear layer.
        targets: int64 `[N]`, each below V or equal to `ignore_index`.
        bias: `[V]`, added to the logits.
        low_rank: Pairs of `[N, R]` and `[V, R]` whose products are added too. Both are cast to the logits' dtype.
        ignore_index: The target of a token that adds nothing to the loss or to a gradient.
        softcap: Logits become `softcap * tanh(logits / softcap)`.
        divisor: By default the number of tokens that are not ignored.
        most_scored: Gives a bound on the tokens that are not ignored, if it knows that all targets are in range. That
            spares a wait for the device.
        backend: The backend's name; None chooses one.
    """
    hidden, weight, softcap = checked_head(hidden, weight, targets, softcap)
    terms = [(x.to(hidden.dtype), w.to(hidden.dtype)) for x, w in low_rank]
    if bias is not None:  # As one more product, wide enough for the matrix units.
        column = torch.nn.functional.pad(bias.to(hidden.dtype)[..., None], (0, _BIAS_WIDTH - 1))
        terms.append((hidden.new_ones(hidden.shape[0], _BIAS_WIDTH), column))
    for x, w in terms:
        if x.ndim != 2 or x.shape[0] != hidden.shape[0] or w.shape != (weight.shape[0], x.shape[1]):
            raise ValueError(f"bias must be [V], and low_rank hold [N, R] with [V, R], for V = {weight.shape[0]}")

    features = ("" if softcap is None else "softcap", "transformed" if is_transformed() else "")
    width = operator.index(hidden.shape[1])
    chosen = registry.select(("linear_cross_entropy", hidden.device, hidden.dtype, width, width), features, backend)
    return chosen.linear_cross_entropy(  # type: ignore[attr-defined]
        hidden,
        weight,
        targets,
        terms,
        ignore_index=operator.index(ignore_index),
        softcap=softcap,
        divisor=divisor,
        most_scored=most_scored,
    )


def checked_head(hidden: Tensor, weight: Tensor, targets: Tensor, softcap: float | None) -> tuple[Tensor, Tensor, Any]:
    """The hidden states and the weight as autocast has them, and the cap as a float."""
    check_tensor("hidden", hidden, FLOAT_DTYPES)
    device = hidden.device
    check_tensor("weight", weight, FLOAT_DTYPES, device)
    check_tensor("targets", targets, (torch.int64,), device)
    if hidden.ndim != 2 or weight.ndim != 2 or weight.shape[1] != hidden.shape[1] or targets.shape != hidden.shape[:1]:
        shapes = ", ".join(str(list(x.shape)) for x in (hidden, weight, targets))
        raise ValueError(f"hidden, weight and targets must have shapes [N, H], [V, H] and [N], got {shapes}")
    if softcap is not None and (softcap := finite_float("softcap", softcap)) <= 0:
        raise ValueError(f"softcap must be positive, got {softcap}")
    if autocast_is_on(device.type):
        narrow = torch.get_autocast_dtype(device.type)
        hidden, weight = (x if x.dtype == torch.float64 else x.to(narrow) for x in (hidden, weight))
    if weight.dtype != hidden.dtype:
        raise TypeError(f"weight must have the dtype of hidden, {hidden.dtype}, got {weight.dtype}")
    return hidden, weight, softcap


def _reference(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    terms: Sequence[tuple[Tensor, Tensor]],
    *,
    ignore_index: int,
    softcap: float | None,
    divisor: Tensor | float | None,
    most_scored: object = None,
) -> Tensor:
    """From the whole matrix of logits."""
    logits = torch.nn.functional.linear(hidden, weight).to(torch.promote_types(hidden.dtype, torch.float32))
    for term in terms:
        logits = logits + torch.nn.functional.linear(*term)
    if softcap is not None:
        with without_autocast(logits):
            logits = softcap * torch.tanh(logits / softcap)
    if divisor is None:
        return torch.nn.functional.cross_entropy(logits, targets, ignore_index=ignore_index)
    return torch.nn.functional.cross_entropy(logits, targets, ignore_index=ignore_index, reduction="sum") / divisor


registry.declare(Operation("linear_cross_entropy", _reference))
