"""The parts that both architectures' layers are built from."""

from typing import NamedTuple

import torch
from torch import nn

from .layout import Layout

INITIAL_DEVIATION = "initial_deviation"


class Request(NamedTuple):
    """What one call asks of every layer. As an argument, it is the same when a checkpointed layer recomputes."""

    layout: Layout
    keep_state: bool
    backend: str | None  # from `use_backend` or the environment


class Recurrence(nn.Module):
    """A module that calls one of the recurrences in `ops`."""

    operation: str

    def __init__(self) -> None:
        super().__init__()
        self.backend: str | None = None  # `patch` ties it to one


def projection(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    """A linear layer without bias, which starts out multiplying its input's size by `gain`."""
    layer = nn.Linear(inputs, outputs, bias=False)  # Quantisers pass over a subclass.
    vars(layer)[INITIAL_DEVIATION] = gain * inputs**-0.5
    return layer


def at_least_float32(x: torch.Tensor) -> torch.Tensor:
    return x if x.dtype == torch.float64 else x.float()
