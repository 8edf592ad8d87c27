"""The contract between an operation and the backends that compute it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._compat import version_of

# Calls with at most this many queries have the feature "short_query": they are decoding, not prefill.
SHORT_QUERY = 16
EMPTY_MAX = -1e38  # wkv4's `max` before any token, as transformers has it.
L2_NORM_EPS = 1e-6  # The gated delta rule adds it to the squared length of a query or a key.


def wkv4_top(numerator: torch.Tensor, denominator: torch.Tensor, top: torch.Tensor) -> torch.Tensor:
    """Sums that are zero hold no token, so their scale must not drown a low key."""
    return top.masked_fill((numerator == 0) & (denominator == 0), EMPTY_MAX)


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


@dataclass(frozen=True)
class Operation:
    """What a file in `ops` declares to the backends."""

    name: str
    reference: Callable[..., Any]  # The definition. Every backend's method has its signature and its results.


class StatePart(NamedTuple):
    name: str  # in an error
    axes: tuple[str, ...]
    fill: float = 0.0  # its value before any token


@dataclass(frozen=True)
class RecurrentOperation(Operation):
    """One that carries a state along T, and takes `initial_state`, `output_final_state` and `cu_seqlens`."""

    options: tuple[str, ...]  # Its other keywords: "scale", "key_mask", and any number of bools.
    state: tuple[StatePart, ...]  # A state with one part is a bare tensor.
    state_shapes: Callable[..., Sequence[Sequence[int]]]  # From the inputs, each part's sizes after N.
    out_shape: Callable[..., Sequence[int]]  # From the inputs.
    decay: tuple[int, str] | None = None  # The place and the name of the input that is the logarithm of a decay.


class RotaryStyle(NamedTuple):
    interleaved: bool = False  # Channel 2i pairs with 2i + 1. Otherwise channel i pairs with i + R/2.
    tables: str = "channels"  # They have a column for each channel, for each of the "pairs", or that in a "first half".
    keeps_dtype: bool = False  # Wider tables do not widen the result.

    def turned(self, table_width: int) -> int:
        """R, the number of channels that turn."""
        return 2 * table_width if self.tables == "pairs" else table_width

    def features(self) -> tuple[str, ...]:
        return ("interleaved",) if self.interleaved else ()


class Logits(NamedTuple):
    """What is done to a head's result, in this order."""

    scale: float
    softcap: float | None
    temperature: float


class Sampling(NamedTuple):
    """What is done to a row of scores before a token is drawn, in this order. The defaults do nothing."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class Passes(NamedTuple):
    """A function and its derivative, for code that is its own autograd node."""

    forward: Callable[..., tuple[torch.Tensor, tuple[Any, ...]]]  # to its result, and the tensors to keep
    backward: Callable[..., Sequence[torch.Tensor]]  # from the result's gradient and those, to its inputs' gradients


class Callee(NamedTuple):
    """A function of tensors with no weights and no chance in it."""

    run: Callable[..., torch.Tensor]
    passes: Callable[..., Passes | None]  # Asked once before each use, with the same tensors. If None, `run` serves.


class Step(NamedTuple):
    """One operation of a chain. Its inputs and outputs are numbered registers; an absent tensor's holds None.

    | kind | inputs | options |
    | linear | x, an update that only this step reads, weight, bias | None, or what gives an absent, frozen weight |
    | low_rank | x, and an adapter's two weights in any dtype | its scale |
    | norm | x, residual, weight, bias | eps; "rms", "once", "offset" or "layer"; whether autocast widens it |
    | glu | gate, up, and a following linear layer's weight and bias | activation, gated |
    | rotary | q, k, cos, sin | a `RotaryStyle`, and the axis of the tokens |
    | update | a result, and an update in any dtype | |
    | add, scale, dropout | two tensors, or one | the factor, the rate |
    | split, heads, swap, merge | one tensor, to or from [B, H, T, D] | the widths, D |
    | rows | a tensor [B, T, ...], to [B * T, C] | |
    | batch | [B * T, C], and a tensor that has B and T | none for [B, T, C], or D for [B, T, H, D] |
    | call | a `Callee`, and the tensors that it takes | |
    """

    kind: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: tuple[Any, ...]


class Chain(NamedTuple):
    """A backend's `chain(chain, *inputs)` returns its outputs. An input among those is handed through.

    `token_chain` does the same for one token of each row, without gradients. `recomputed_chain` keeps only its inputs,
    and runs the steps again for their gradients, so it has no dropout. A chain with a call is not for use under hooks
    for saved tensors, unless it is recomputed.
    """

    steps: tuple[Step, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    width: int  # of its widest norm
    schedules: dict[Any, Any]  # room for what a backend works out about it


class SharedMask:
    """Goes with one mask from layer to layer of a forward pass, and keeps what a backend has made of it."""

    def __init__(self, rows: int = 1) -> None:
        self.rows = rows  # The call's one row is this many of equal length, and no sequence spans two.
        self._last: tuple[tuple[Any, ...], Any] = (), None

    def get(self, build: Callable[..., Any], *arguments: Any) -> Any:
        """`build(*arguments)`, unless the last call was the same."""
        if torch.compiler.is_compiling():
            return build(*arguments)
        if self._last[0] != (key := (build, *map(_stamp, arguments))):
            self._last = key, (build(*arguments), arguments)  # The tensors are held, so that their ids stay theirs.
        return self._last[1][0]


def _stamp(argument: Any) -> Any:
    """Bool and integer tensors are the mask's own. A bias may be a layer's."""
    if not isinstance(argument, torch.Tensor):
        return argument
    return argument.is_floating_point() and (id(argument), argument.is_inference() or version_of(argument))


# By name. `registry.declare` fills it after the backends are imported, so they read it when they are called.
OPERATIONS: dict[str, Any] = {}


class BackendError(ValueError):
    """A backend is unknown, or cannot run the call that it was asked for."""


class Call(NamedTuple):
    """What a backend may know about a call when it is chosen.

    It holds no lengths or batch sizes, so that a whole run needs few decisions. Fields may be added at the end.
    """

    operation: str
    device: torch.device
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    features: frozenset[str] = frozenset()


class Backend:
    """One way to compute operations. A subclass defines a method for each one it has, named as in `attune.ops`.

    Such a method gets checked arguments with their defaults filled in: tensors by position, options by keyword. It
    returns what the operation's reference returns, differentiably. `kernels` makes such methods from pairs of kernels.
    """

    name: str
    shares_masks = False  # Its `attention` takes `shared`, a `SharedMask` or None.

    def reasons(self, call: Call) -> list[str]:
        """Why this backend cannot run `call`; empty if it can. The answer is cached."""
        return []

    def priority(self, call: Call) -> int | None:
        """The highest priority among the able backends is chosen. None means that this one runs only by name."""
        return 100


def wrong_device(call: Call, device_type: str) -> list[str]:
    """The reason of a backend that runs on one type of device only."""
    if call.device.type == device_type:
        return []
    return [f"needs {device_type} tensors, got {call.device.type}"]
