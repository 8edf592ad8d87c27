"""The kinds of differentiation that a pair of kernels cannot give."""

from collections.abc import Callable
from typing import Any, NoReturn

from ..base import Call


def transform_reasons(call: Call) -> list[str]:
    """Every backend that is made of kernels has these among its reasons."""
    return ["torch.func and forward-mode derivatives cannot cross it"] if "transformed" in call.features else []


def second_derivative_refusal(kernels: str, alternative: str) -> Callable[..., NoReturn]:
    def refuse(ctx: Any, *gradients: Any) -> NoReturn:
        raise RuntimeError(f"{kernels} have no second derivative; {alternative} has one")

    return refuse
