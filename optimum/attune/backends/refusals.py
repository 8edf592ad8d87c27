"""What a kernel's gradient does when it is differentiated in turn."""

from collections.abc import Callable
from typing import Any, NoReturn


def second_derivative_refusal(kernels: str, alternative: str) -> Callable[..., NoReturn]:
    def refuse(ctx: Any, *gradients: Any) -> NoReturn:
        raise RuntimeError(f"{kernels} have no second derivative; {alternative} has one")

    return refuse
