"""Finds the operation at which a non-finite value that reaches the loss or a gradient first appears.

Each piece of memory that holds one remembers its origin, and hands it to the results computed from it. An infinity
that a softmax or a `where` absorbs therefore leads nowhere, and is never reported.
"""

import contextlib
import enum
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .finding import Finding
from .sites import Site, Sites
from .tracing import Operation, Trace, held_tensors, local, memory_of, tensors_in

_ALLOCATIONS = frozenset({"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"})
_OVERWRITES = frozenset({"copy_", "fill_", "normal_", "uniform_", "zero_"})
_RANGE = "Compute this part in a wider dtype, or scale its inputs down."
_ZERO = "Keep its argument away from zero and from negative values, in masked entries too."
_EXPONENT = (
    "Keep the exponent at or below 0: subtract the maximum, sum log decays over a forward range of tokens only, "
    "and mask with -inf before exp, not after."
)
_REMEDIES = {
    **dict.fromkeys(("exp", "exp2", "expm1"), _EXPONENT),
    **dict.fromkeys(("div", "log", "log2", "log10", "log1p", "reciprocal", "rsqrt", "sqrt"), _ZERO),
}


class _Value(enum.IntEnum):
    """The worst value in a tensor. Masks are made of the mildest."""

    FINITE, MINUS_INF, INF, NAN = range(4)

    def __str__(self) -> str:
        return ("finite", "-inf", "inf", "NaN")[self]


class _Origin(NamedTuple):
    order: int
    site: Site
    subject: str
    cause: str
    remedy: str
    is_fault: bool = True  # not so for a mask's infinity, or for memory that is yet to be filled


def first_non_finite(model: nn.Module, step: Callable[[], object]) -> Finding | None:
    """Run `step`, a forward and a backward pass, and name the origin of its first non-finite value that matters.

    One matters if it reaches a parameter's gradient, or the loss where `step` returns it.
    """
    sites = Sites(model)
    origins = Origins(sites)
    with origins.watching_gradients(), Trace(sites, origins).running():
        result = step()
    origins.inspect_result(result)
    return origins.finding()


class Origins:
    """An observer of a `Trace`. It waits for the device after every operation."""

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._order = itertools.count()
        self._of_memory: dict[object, _Origin] = {}
        self._overwritten: list[tuple[_Value, _Origin]] = []
        self._reached: list[tuple[_Origin, str]] = []

    @contextlib.contextmanager
    def watching_gradients(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for parameter in self._sites.model.parameters():
                if parameter.requires_grad:
                    stack.enter_context(parameter.register_hook(self.inspect_gradient))
            yield
        # A sharded parameter is not the one that the forward pass used.
        for parameter in self._sites.model.parameters():
            if parameter.grad is not None and hasattr(parameter.grad, "_local_tensor"):
                self.inspect_gradient(parameter.grad)

    def inspect_gradient(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._inspect(gradient, _Value.MINUS_INF, "the gradients")

    def inspect_result(self, result: object) -> None:
        for tensor in tensors_in(result):
            # Logits may rule a token out with -inf.
            if tensor.numel() == 1:
                self._inspect(tensor, _Value.MINUS_INF, "the loss")
            else:
                self._inspect(tensor, _Value.INF, "the output")

    def finding(self) -> Finding | None:
        if not self._reached:
            return None
        origin = min((origin for origin, _ in self._reached), key=lambda origin: origin.order)
        reached = " and ".join(sorted({what for other, what in self._reached if other is origin}, reverse=True))
        cause = f"{origin.cause} It reaches {reached}."
        return self._sites.finding(
            origin.site, kind="non-finite", subject=origin.subject, cause=cause, remedy=origin.remedy
        )

    def before(self, operation: Operation) -> None:
        read = [] if operation.name in _OVERWRITES else operation.written
        self._overwritten = self._sources(read, operation.site)

    def after(self, operation: Operation, results: list[Tensor]) -> None:
        for result in results:
            if operation.name in _ALLOCATIONS:
                cause = "Memory allocated here holds a non-finite value: a kernel outside torch wrote it, or none did."
                remedy = "Look at the code that fills this tensor."
                self._of_memory[memory_of(result)] = self._new(operation, cause, remedy, is_fault=False)
            elif value := _worst(result):
                self._of_memory[memory_of(result)] = self._origin(operation, result, value)

    def _inspect(self, tensor: Tensor, least: _Value, what: str) -> None:
        with torch._C._DisableTorchDispatch():
            self._reached += [(origin, what) for value, origin in self._sources([tensor], Site()) if value >= least]

    def _origin(self, operation: Operation, result: Tensor, value: _Value) -> _Origin:
        read = [x for x in tensors_in(operation.arguments) if not any(x is other for other in operation.written)]
        sources = self._overwritten + self._sources(read, operation.site)
        worst, source = max(sources, key=lambda it: (it[1].is_fault, it[0], -it[1].order), default=(None, None))
        if worst is not None and source is not None and (source.is_fault or worst >= value):
            return source
        written_out = [x for x in operation.arguments if isinstance(x, float) and not math.isfinite(x)]
        if value is _Value.NAN and (source is not None or any(map(math.isinf, written_out))):
            cause = f"`{operation.name}` turns an infinity, set at {source.site if source else 'this line'}, into NaN."
            remedy = "Let no row be masked entirely, and apply a mask by selecting, not by multiplying."
            return self._new(operation, cause, remedy)
        if written_out:
            remedy = "Keep masked entries out of the loss."
            return self._new(operation, f"`{operation.name}` sets values to {value}.", remedy, is_fault=False)
        if source is not None and not _overflows(operation, worst):
            return source
        dtype = str(result.dtype).removeprefix("torch.")
        cause = f"`{operation.name}` gives {value} in {dtype} from finite values{_span(read)}."
        return self._new(operation, cause, _REMEDIES.get(operation.name.rstrip("_"), _RANGE))

    def _new(self, operation: Operation, cause: str, remedy: str, is_fault: bool = True) -> _Origin:
        if operation.node is None:
            subject, when = operation.name, "In the forward pass"
        else:
            subject, when = operation.node, "In the backward pass of this line"
            if operation.node.startswith(("Div", "Log", "Pow", "Rsqrt", "Sqrt")) and "Softmax" not in operation.node:
                remedy = _ZERO
        return _Origin(next(self._order), operation.site, subject, f"{when}: {cause}", remedy, is_fault)

    def _sources(self, tensors: list[Tensor], site: Site) -> list[tuple[_Value, _Origin]]:
        found = [(value, tensor) for tensor in tensors if (value := _worst(tensor))]
        for value, tensor in found:
            if memory_of(tensor) not in self._of_memory:
                self._of_memory[memory_of(tensor)] = self._given(tensor, value, site)
        return [(value, self._of_memory[memory_of(tensor)]) for value, tensor in found]

    def _given(self, tensor: Tensor, value: _Value, site: Site) -> _Origin:
        """The origin of a value that no operation of this step made."""
        order, is_fault = next(self._order), value is not _Value.MINUS_INF
        for module, name, held in held_tensors(self._sites.model):
            if memory_of(held) == memory_of(tensor):
                cause = f"`{name}` already held {value} before the step."
                remedy = "Load or initialise it again; if training spoiled it, look at an earlier step."
                return _Origin(order, site._replace(module=module), name, cause, remedy, is_fault)
        cause = f"A tensor of shape {list(tensor.shape)} that was made outside the step, or by hand, holds {value}."
        return _Origin(order, site, "input", cause, "Look at the data that this line is given.", is_fault)


def _overflows(operation: Operation, worst: _Value | None) -> bool:
    """Whether an infinite result is new, although a mask's -inf went in: exp takes that to 0."""
    return worst is _Value.MINUS_INF and operation.name.startswith("exp")


def _bounds(tensor: Tensor) -> tuple[float, float] | None:
    tensor = local(tensor).detach()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta
    if not (tensor.is_floating_point() and is_dense and tensor.numel()) or tensor._is_zerotensor():
        return None
    low, high = torch.stack(torch.aminmax(tensor.float() if tensor.element_size() == 1 else tensor)).tolist()
    return low, high


def _worst(tensor: Tensor) -> _Value:
    low, high = _bounds(tensor) or (0.0, 0.0)
    if math.isnan(high):
        return _Value.NAN
    return _Value.INF if high == math.inf else _Value.MINUS_INF if low == -math.inf else _Value.FINITE


def _span(tensors: list[Tensor]) -> str:
    spans = [f"{bounds[0]:.4g} to {bounds[1]:.4g}" for tensor in tensors[:3] if (bounds := _bounds(tensor))]
    return f" ({'; '.join(spans)})" if spans else ""
