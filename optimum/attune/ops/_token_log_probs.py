"""Each target's log-probability under a linear head, and the entropy there, without the matrix of logits."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import registry
from ..backends.base import Logits, Operation
from ._checks import FLOAT_DTYPES, check_tensor, finite_float, is_transformed
from ._linear_cross_entropy import checked_head


class TokenScores(NamedTuple):
    """Each is `[N]`. The first two are differentiable."""

    log_probs: Tensor
    entropy: Tensor
    mean_logits: Tensor
    is_top1: Tensor  # bool; of equal logits, the first is the top one


def token_log_probs(
    hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None, *, scale: float = 1.0,
    softcap: float | None = None, temperature: float = 1.0, backend: str | None = None,
) -> TokenScores:  # fmt: skip
    """The logits are `scale * (hidden @ weight.T + bias)`, then capped, then divided by `temperature`.

    `hidden` is `[N, H]`, `weight` `[V, H]`, and `targets` int64 `[N]`, each below V. The results are at least float32.
    """
    hidden, weight, softcap = checked_head(hidden, weight, targets, softcap)
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES, hidden.device)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must have shape [{weight.shape[0]}], got {list(bias.shape)}")
    if (temperature := finite_float("temperature", temperature)) <= 0:
        raise ValueError(f"temperature must be positive, got {temperature}")
    width, features = operator.index(hidden.shape[1]), ("transformed",) * is_transformed()
    chosen = registry.select(("token_log_probs", hidden.device, hidden.dtype, width, width), features, backend)
    method = (chosen if len(targets) else registry.REFERENCE).token_log_probs  # type: ignore[attr-defined]
    return TokenScores(
        *method(hidden, weight, targets, bias, Logits(finite_float("scale", scale), softcap, temperature))
    )


def _reference(
    hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, form: Logits
) -> tuple[Tensor, ...]:
    logits = torch.nn.functional.linear(hidden, weight).to(torch.promote_types(hidden.dtype, torch.float32))
    logits = (logits if bias is None else logits + bias) * form.scale
    logits = (logits if form.softcap is None else form.softcap * torch.tanh(logits / form.softcap)) / form.temperature
    every = logits.log_softmax(1)
    picked, entropy = every.gather(1, targets[:, None])[:, 0], -(every.exp() * every).sum(1)
    return picked, entropy, logits.detach().mean(1), logits.argmax(1) == targets


registry.declare(Operation("token_log_probs", _reference))
