"""The inputs of one recurrence benchmark, and its right answer."""

import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from optimum import attune

from .base import Call, Disagreement, relative_error

Recur = Callable[[], Tensor]
INPUT_NAMES = {"wkv4": "kvwu", "wkv6": "rkvwu", "gsa": "qkvsg"}
# These tell right from wrong. How accurate a right rival is stands in its facts.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
TAIL = 160  # The last row's last tokens are checked in float64, which would be too slow for all of them.
SLOTS = 64


@dataclass(frozen=True)
class Shape:
    operation: str
    batch: int
    length: int
    width: tuple[int, ...]  # (C,) or (H, D)
    dtype: torch.dtype
    hard_gates: bool = False

    def __str__(self) -> str:
        width = "C{}" if self.operation == "wkv4" else "H{} D{}"
        title = f"{self.operation} B{self.batch} T{self.length} {width.format(*self.width)}"
        return title + " hard gates" * self.hard_gates


def random_inputs(shape: Shape, generator: torch.Generator) -> list[Tensor]:
    """In the operation's order. For wkv4's `w` stands the parameter that the peers take, `log(-w)`."""
    random = functools.partial(torch.randn, generator=generator, device=generator.device)
    tokens = (shape.batch, shape.length, *shape.width)
    values = [random(tokens, dtype=shape.dtype) for _ in range(2 if shape.operation == "wkv4" else 3)]
    if shape.operation == "wkv4":
        gates = [random(shape.width) - 1, random(shape.width)]
    elif shape.operation == "wkv6":
        w = -(random(tokens) - 1).exp()
        if shape.hard_gates:
            w = w.masked_fill(torch.rand(tokens, generator=generator, device=generator.device) < 0.02, -1e4)
        gates = [w, random(shape.width)]
    else:
        g = logsigmoid(random(*tokens[:3], SLOTS)) / 8
        gates = [-g.expm1(), g]
    return values + [gate.to(shape.dtype) for gate in gates]


def log_decay(parameter: Tensor) -> Tensor:
    return -parameter.to(torch.promote_types(parameter.dtype, torch.float32)).exp()


def ours(operation: str, inputs: Sequence[Tensor], **options: Any) -> tuple[Tensor, Any]:
    if operation == "wkv4":
        k, v, parameter, u = inputs
        inputs = (k, v, log_decay(parameter), u)
    return getattr(attune.ops, operation)(*inputs, **options)


def _state_after(operation: str, inputs: Sequence[Tensor]) -> Any:
    """The final state as one sum over tokens. It is for float64 and keys of ordinary size."""
    if operation == "wkv4":
        k, v, parameter, _ = inputs
        age = torch.arange(k.shape[1], device=k.device).flip(0)[:, None]
        weights = (k - age * parameter.exp()).exp()
        return (weights * v).sum(1), weights.sum(1), k.new_zeros(len(k), k.shape[2])
    gate = inputs[3 if operation == "wkv6" else 4]
    left = (gate.flip(1).cumsum(1).flip(1) - gate).exp()
    outer_sum = functools.partial(torch.einsum, "btha,bthc->bhac")
    _, k, v, s, _ = inputs
    return outer_sum(k * left, v) if operation == "wkv6" else (outer_sum(k, s * left), outer_sum(s * left, v))


def _is_per_token(x: Tensor) -> bool:
    return x.ndim > 2


def _tail(x: Tensor) -> Tensor:
    return x[-1:, -TAIL:] if _is_per_token(x) else x


def saved_bytes(call: Callable[[], Any]) -> tuple[Any, int]:
    """The result of `call`, and the bytes that autograd keeps for its backward pass."""
    sizes = {}

    def count(x: Tensor) -> Tensor:
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
        return call(), sum(sizes.values())


def kernel_time(call: Call) -> dict[str, float]:
    """The GPU's time for a call that is queued before its first kernel starts. A profiler would slow later calls."""
    times = []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(40_000_000)
        start.record()
        call()
        end.record()
        queued_in_time = not start.query()
        end.synchronize()
        if queued_in_time:
            times.append(start.elapsed_time(end))
    return {"kernel_ms": float(f"{statistics.median(times):.3g}")} if times else {}


class Problem:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape, self.device = shape, device
        generator = torch.Generator(device).manual_seed(0)
        self.inputs = [x.requires_grad_() for x in random_inputs(shape, generator)]
        self.grad_out = torch.randn(self.inputs[0].shape, generator=generator, device=device, dtype=shape.dtype)

    def step(self, recur: Recur, backward: bool) -> Call:
        """A call that returns the output, and then the gradients if `backward`."""

        def call() -> tuple[Tensor, ...]:
            out = recur()
            return (out, *torch.autograd.grad(out, self.inputs, self.grad_out)) if backward else (out,)

        return call

    @functools.cached_property
    def expected(self) -> list[Tensor]:
        """The tail's output and gradients in float64. Those of parameters count a loss on the tail alone."""
        operation = self.shape.operation
        place = self.device if self.device.type == "cuda" else "cpu"  # Not every device has float64.
        row = [(x[-1:] if _is_per_token(x) else x).detach().to(place).double().requires_grad_() for x in self.inputs]
        state = _state_after(operation, [x[:, :-TAIL] if _is_per_token(x) else x for x in row])
        out, _ = ours(operation, [_tail(x) for x in row], initial_state=state, backend="reference")
        gradients = torch.autograd.grad(out, row, _tail(self.grad_out).to(place).double())
        return [_tail(x).detach().float().to(self.device) for x in (out, *gradients)]

    def verify(self, recur: Recur, results: Sequence[Tensor]) -> dict[str, Any]:
        """Hold the results of `step(recur)` against float64."""
        actual, saved = [_tail(x) for x in results], {}
        if len(results) > 1:
            out, held = saved_bytes(recur)
            saved["saved_over_inputs"] = round(held / sum(x.nbytes for x in self.inputs), 3)
            on_tail = torch.zeros_like(self.grad_out)
            _tail(on_tail).copy_(_tail(self.grad_out))
            if parameters := [x for x in self.inputs if not _is_per_token(x)]:
                actual[-len(parameters) :] = torch.autograd.grad(out, parameters, on_tail)
        names = ["error", *(f"error_d{name}" for name in INPUT_NAMES[self.shape.operation])]
        errors = {name: relative_error(*pair) for name, *pair in zip(names, actual, self.expected, strict=False)}
        limit = TOLERANCE[self.shape.dtype]
        for (name, error), result in zip(errors.items(), results, strict=True):
            if not (error <= limit and result.isfinite().all()):
                found = ", ".join(f"{name}={error:.2g}" for name, error in errors.items())
                raise Disagreement(f"{name} is past {limit}, or its tensor is not finite: {found}")
        return {**{name: float(f"{error:.2g}") for name, error in errors.items()}, **saved}
