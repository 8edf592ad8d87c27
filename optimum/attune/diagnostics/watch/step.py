"""One optimizer step as plain data: the body of a replay file."""

from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from torch import Tensor


class Forward(TypedDict):
    kind: Literal["forward"]
    id: int
    inputs: Any  # `(args, kwargs)`, as `values.encode` writes them
    conditions: dict[str, Any]  # what `conditions.capture` gives


class Backward(TypedDict):
    """What the loss sent back into one forward's outputs. That stands for the loss, whose code cannot be saved."""

    kind: Literal["backward"]
    of: int
    gradients: dict[str, str]  # from an output's path to a tensor's key
    norms: dict[str, str]  # the same, for gradients too large to keep


@dataclass
class Step:
    passes: list[Forward | Backward]  # in the order in which they ran
    tensors: dict[str, Tensor]
    trainable: list[str]
    gap: str | None = None  # why the step cannot be replayed
    at_zero_scale: bool = False  # whether to replay with a loss scale of 0, at which nothing overflows

    def body(self, weights_file: str | None) -> dict[str, Any]:
        kept = {"passes": self.passes, "trainable": self.trainable, "at_zero_scale": self.at_zero_scale}
        return {**kept, "weights": weights_file}
