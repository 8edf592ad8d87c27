"""Each kind of step in a chain. Its forward function returns its results, and what its backward one gets."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import linear

from .... import _compat
from ...base import Callee, Chain, Step
from ...kernels.observers import unobserved
from .operations import OPERATIONS, Kernels, launchers
from .results import promoted


class ForwardPass:
    def __init__(
        self, chain: Chain, inputs: Sequence[Any], wanted: frozenset[int] = frozenset(),
        unread: frozenset[int] = frozenset(), keeps: bool = True,
    ) -> None:  # fmt: skip
        self.values = dict(zip(chain.inputs, inputs, strict=True))
        self.kernels = launchers() if unobserved(inputs[0]) else OPERATIONS
        self.given, self.keeps = chain.inputs, keeps
        self.wanted = wanted  # the registers that get a gradient
        self.unread = unread  # These results are left out.
        self.notes: dict[int, Any] = {}  # by a step's first result: what its backward function needs besides tensors
        self.autocast = None
        if _compat.is_any_autocast_enabled() and torch.is_autocast_enabled(device := inputs[0].device.type):
            self.autocast = torch.get_autocast_dtype(device)
        self._steps = chain.steps
        self._cast: dict[int, Tensor] = {}
        self._adapters: dict[int, Tensor] = {}

    def weights(self) -> Iterable[Tensor]:
        """The adapters' copies. Like parameters, they are small or shared, and no hook need see them saved."""
        return self._adapters.values()

    def adapter(self, register: int, dtype: torch.dtype) -> Tensor:
        """Its weight in that dtype. All of a chain's are cast in one launch."""
        if not self._adapters:
            registers = (it for step in self._steps if step.kind == "low_rank" for it in step.inputs[1:])
            self._adapters = {it: self.values[it] for it in registers}
        if self._adapters[register].dtype is not dtype:
            weights = list(self._adapters.values())
            copies = [torch.empty_like(it, dtype=dtype) for it in weights]
            _compat.foreach_copy(copies, weights)
            self._adapters = dict(zip(self._adapters, copies, strict=True))
        return self._adapters[register]

    def narrowed(self, register: int, x: Any) -> Any:
        """As autocast hands it to a product. Queries, keys and values share one copy of their input."""
        if x is None or self.autocast is None or x.dtype is self.autocast:
            return x
        if register not in self._cast:
            self._cast[register] = x.to(self.autocast)
        return self._cast[register]


class BackwardPass:
    """The gradient of a register in `flat` may be [N, C], as a product leaves it, instead of the register's shape."""

    def __init__(
        self, kernels: Kernels, wanted: frozenset[int], flat: frozenset[int], shapes: dict[int, Any],
        notes: dict[int, Any], found: dict[int, Tensor],
    ) -> None:  # fmt: skip
        self.kernels, self.wanted, self.flat, self.shapes, self.notes = kernels, wanted, flat, shapes, notes
        self.found = found  # each register's gradient so far
        self.own: set[int] = set()  # Nothing else holds these gradients, so a step may write to them.

    def add(self, register: int, gradient: Tensor) -> None:
        if register in self.wanted:
            if gradient.shape != (shape := self.shapes[register]):
                if gradient.numel() != shape.numel():
                    gradient = gradient.sum_to_size(shape)
                elif register not in self.flat:
                    gradient = gradient.reshape(shape)
            if (earlier := self.found.get(register)) is not None:
                gradient = earlier + (gradient if gradient.shape == earlier.shape else gradient.reshape(earlier.shape))
            self.found[register] = gradient
            self.own.discard(register)

    def add_product(self, register: int, left: Tensor, right: Tensor) -> None:
        earlier = self.found.get(register)
        if earlier is not None and earlier.dtype is not left.dtype:
            self.add(register, left.mm(right))
        elif earlier is not None and register in self.own:
            _rows(earlier).addmm_(left, right)
        else:
            total = left.mm(right) if earlier is None else _rows(earlier).addmm(left, right)
            self.found[register] = total if register in self.flat else total.view(self.shapes[register])
            self.own.add(register)

    def add_parameters(self, weight: int, bias: int, d_out: Tensor, x: Any) -> None:
        """Those of a linear layer, from `d_out` [N, out]. Each use of a parameter has a register of its own."""
        if weight in self.wanted:
            self.found[weight] = d_out.t().mm(_rows(x))
        if bias in self.wanted:
            self.found[bias] = self.kernels.bias_gradient(d_out)


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])


def _as_rows(d_out: Tensor, weight: Tensor) -> Tensor:
    return _rows(d_out if d_out.dtype is weight.dtype else d_out.to(weight.dtype))


def _linear(run: ForwardPass, step: Step, x: Any, update: Any, weight: Any, bias: Any) -> Any:
    if run.autocast is not None:
        x, update, weight, bias = map(run.narrowed, step.inputs, (x, update, weight, bias))
    kept = x if step.inputs[2] in run.wanted else None, weight
    if step.outputs[0] in run.unread:
        return (None,), kept
    if weight is None:  # It is made again in the backward pass.
        weight = step.options[0]().to(x.dtype)
        bias = bias if bias is None else bias.to(x.dtype)
    if update is None:
        return (linear(x, weight, bias),), kept
    out = update.clone() if step.inputs[1] in run.given else update
    out.view(-1, out.shape[-1]).addmm_(_rows(x), weight.t())
    return (out if bias is None else out.add_(bias),), kept


def _linear_backward(run: BackwardPass, step: Step, d_outputs: Any, x: Tensor | None, weight: Any) -> None:
    if weight is None:
        weight = step.options[0]().to(d_outputs[0].dtype)
    d_out = _as_rows(d_outputs[0], weight)
    run.add_parameters(step.inputs[2], step.inputs[3], d_out, x)
    if step.inputs[1] in run.wanted:
        run.add(step.inputs[1], d_outputs[0])
    if step.inputs[0] in run.wanted:
        run.add_product(step.inputs[0], d_out, weight)


def _low_rank(run: ForwardPass, step: Step, x: Tensor, *weights: Tensor) -> Any:
    x = run.narrowed(step.inputs[0], x)
    down, up = run.adapter(step.inputs[1], x.dtype), run.adapter(step.inputs[2], x.dtype)
    low = _scaled_product(_rows(x), down.t(), step.options[0])
    out = None if step.outputs[0] in run.unread else low.mm(up.t()).view(*x.shape[:-1], -1)
    return (out,), (x, low, down, up)


def _low_rank_backward(
    run: BackwardPass, step: Step, d_outputs: Any, x: Tensor, low: Tensor, down: Tensor, up: Tensor
) -> None:
    d_out = _as_rows(d_outputs[0], up)
    d_low = _scaled_product(d_out, up, step.options[0])
    for register, left, right in ((step.inputs[1], d_low, _rows(x)), (step.inputs[2], d_out, low)):
        if register in run.wanted:  # Adapters are float32, and so is the product before it is rounded.
            widens = left.is_cuda and left.dtype is not torch.float32
            run.add(register, torch.mm(left.t(), right, out_dtype=torch.float32) if widens else left.t().mm(right))
    if step.inputs[0] in run.wanted:
        run.add_product(step.inputs[0], d_low, down)


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    if scale == 1.0:
        return left.mm(right)
    return left.new_empty(left.shape[0], right.shape[1]).addmm_(left, right, beta=0.0, alpha=scale)


def _norm(run: ForwardPass, step: Step, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Any) -> Any:
    eps, kind, autocasts = step.options
    if residual is not None and residual.shape != x.shape:
        x, residual = torch.broadcast_tensors(x, residual)
    if weight.shape != (x.shape[-1],) or (bias is not None and bias.shape != weight.shape):
        raise RuntimeError(f"a norm with a weight of shape {list(weight.shape)} is given {list(x.shape)}")
    found = run.kernels.norm(x, weight, bias, residual, eps, kind, autocasts and x.is_cuda and run.autocast is not None)
    stream = x if residual is None else found[1]
    return (found[0], stream), (stream, weight)


def _norm_backward(run: BackwardPass, step: Step, d_outputs: Any, stream: Tensor, weight: Tensor) -> None:
    (d_out, d_stream), (x, residual, *parameters) = d_outputs, step.inputs
    if d_stream is None and residual not in run.wanted and run.shapes.get(x) == stream.shape:
        d_stream = run.found.pop(x, None)  # The kernel adds it in passing.
    if d_out is not None:
        sums = 2 if parameters[1] in run.wanted else int(parameters[0] in run.wanted)
        d_stream, *d_parameters = run.kernels.norm_backward(stream, weight, d_out, d_stream, *step.options[:2], sums)
        for at in range(sums):
            run.add(parameters[at], d_parameters[0][at])
    run.add(x, d_stream)
    run.add(residual, d_stream)


def _glu(run: ForwardPass, step: Step, gate: Tensor, up: Tensor | None, weight: Any, bias: Any) -> Any:
    if up is not None and (up.shape != gate.shape or up.dtype is not gate.dtype):
        gate, up = (it.to(promoted(gate.dtype, up.dtype)) for it in torch.broadcast_tensors(gate, up))
    out = run.kernels.glu(gate, up, *step.options)
    if weight is not None:
        if run.autocast is not None:
            weight, bias = map(run.narrowed, step.inputs[2:], (weight, bias))
        out = linear(out, weight, bias)
    return (out,), (gate, up, weight)


def _glu_backward(run: BackwardPass, step: Step, d_outputs: Any, gate: Tensor, up: Any, weight: Any) -> None:
    """The linear layer's input was not kept: the kernel computes it again in passing."""
    d_out = d_outputs[0]
    if weight is None:
        kernel = run.kernels.glu_backward_in_place if step.outputs[0] in run.own else run.kernels.glu_backward
        d_inputs = kernel(gate, up, d_out, *step.options)
    else:
        d_out = _as_rows(d_out, weight)
        *d_inputs, hidden = run.kernels.glu_backward_and_result(gate, up, d_out.mm(weight), *step.options)
        run.add_parameters(*step.inputs[2:], d_out, hidden.to(weight.dtype))  # type: ignore[call-arg,arg-type]
    for register, gradient in zip(step.inputs, d_inputs, strict=False):
        run.add(register, gradient)


def _rotary(run: ForwardPass, step: Step, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    (style, axis), shape, (rows, tokens, _) = step.options, q.shape, cos.shape
    if len(shape) != 4 or tokens != shape[axis] or rows not in (1, shape[0]):
        raise RuntimeError(f"rotary tables of shape {list(cos.shape)} do not fit queries of {list(shape)}")
    q_dtype, k_dtype = q.dtype, k.dtype
    run.notes[step.outputs[0]] = q_dtype
    if not style.keeps_dtype:
        q_dtype, k_dtype = promoted(q_dtype, cos.dtype), promoted(k_dtype, cos.dtype)
    return run.kernels.rotary(q, k, cos, sin, q_dtype, k_dtype, False, *style[:2], axis), (cos, sin)


def _rotary_backward(run: BackwardPass, step: Step, d_outputs: Any, cos: Tensor, sin: Tensor) -> None:
    (style, axis), dtype = step.options, run.notes[step.outputs[0]]
    d_q, d_k = run.kernels.rotary(*_filled(run, step, d_outputs), cos, sin, dtype, dtype, True, *style[:2], axis)
    run.add(step.inputs[0], d_q)
    run.add(step.inputs[1], d_k)


def _filled(run: BackwardPass, step: Step, d_outputs: list[Any]) -> list[Tensor]:
    if all([it is not None for it in d_outputs]):  # noqa: C419  (a generator is slower)
        return d_outputs
    like = next(it for it in d_outputs if it is not None)
    shapes = map(run.shapes.__getitem__, step.outputs)
    return [like.new_zeros(shape) if it is None else it for it, shape in zip(d_outputs, shapes, strict=True)]


def _dropout(run: ForwardPass, step: Step, x: Tensor) -> Any:
    out, kept = torch.native_dropout(x, step.options[0], True)
    return (out,), (kept,)


def _dropout_backward(run: BackwardPass, step: Step, d_outputs: Any, kept: Tensor) -> None:
    run.add(
        step.inputs[0], torch.ops.aten.native_dropout_backward.default(d_outputs[0], kept, 1 / (1 - step.options[0]))
    )


def _call(run: ForwardPass, step: Step, callee: Callee, *tensors: Tensor) -> Any:
    """Unless it has passes, its gradients come from a graph of its own."""
    if run.kernels is not OPERATIONS and (passes := callee.passes(*tensors)) is not None:
        out, kept = passes.forward(*tensors)
        run.notes[step.outputs[0]] = passes.backward
        return (out,), kept
    if not run.keeps or step.outputs[0] not in run.wanted:
        return (callee.run(*tensors),), ()
    leaves = [it.detach().requires_grad_(at in run.wanted) for at, it in zip(step.inputs[1:], tensors, strict=True)]
    # What it saves is read a moment later, so hooks that offload must not see it.
    hooks = (
        saved_tensors_hooks(Tensor.detach, lambda it: it) if _compat.saving_is_hooked() else contextlib.nullcontext()
    )
    with torch.enable_grad(), hooks:
        out = callee.run(*leaves)
    return (out.detach(),), (out, *leaves)


def _call_backward(run: BackwardPass, step: Step, d_outputs: Any, *kept: Any) -> None:
    registers: Any = step.inputs[1:]
    if (backward := run.notes.get(step.outputs[0])) is not None:
        found = backward(d_outputs[0], *kept)
    else:
        registers = {at: it for at, it in zip(registers, kept[1:], strict=True) if at in run.wanted}
        # That graph lasts as long as its result is kept, which is up to the outer pass.
        found = torch.autograd.grad(kept[0], [*registers.values()], d_outputs, retain_graph=True)
    for register, gradient in zip(registers, found, strict=True):
        run.add(register, gradient)


def _keeping_nothing(function: Callable[..., Tensor]) -> Any:
    def forward(run: ForwardPass, step: Step, *tensors: Tensor) -> Any:
        return (None if step.outputs[0] in run.unread else function(*tensors, *step.options),), ()

    return forward


def _add_backward(run: BackwardPass, step: Step, d_outputs: Any) -> None:
    for register in step.inputs:
        run.add(register, d_outputs[0])


def _to_rows(run: ForwardPass, step: Step, x: Tensor) -> Any:
    """A chain's input is kept beside its view, which is outside the graph, so that a second derivative is refused."""
    return (x.reshape(x.shape[0] * x.shape[1], -1),), (x,) if step.inputs[0] == run.given[0] else ()


def _to_batch(run: ForwardPass, step: Step, x: Any, like: Tensor) -> Any:
    batch, tokens, _ = like.shape
    return (None if step.outputs[0] in run.unread else x.view(batch, tokens, -1, *step.options),), ()


def _reshape_backward(run: BackwardPass, step: Step, d_outputs: Any, *unread: Tensor) -> None:
    shape = run.shapes[register := step.inputs[0]]
    run.add(register, d_outputs[0].reshape(-1, shape[-1]) if register in run.flat else d_outputs[0].reshape(*shape))


FORWARD: dict[str, Any] = {
    "linear": _linear,
    "low_rank": _low_rank,
    "update": _keeping_nothing(lambda result, update: result + update.to(result.dtype)),
    "norm": _norm,
    "glu": _glu,
    "rotary": _rotary,
    "dropout": _dropout,
    "call": _call,
    "add": _keeping_nothing(torch.add),
    "scale": _keeping_nothing(torch.mul),
    "split": lambda run, step, x: (x.split_with_sizes(step.options[0], -1), ()),
    "heads": lambda run, step, x: ((x.view(*x.shape[:-1], -1, step.options[0]),), ()),
    "swap": lambda run, step, x: ((x.transpose(1, 2),), ()),
    "merge": lambda run, step, x: ((x.flatten(2),), ()),
    "rows": _to_rows,
    "batch": _to_batch,
}
# The kinds whose backward function needs no result of their own, and only so many of their first inputs and weights.
GRADIENTS_READ = {"add": 0, "scale": 0, "update": 0, "batch": 0, "linear": 1, "low_rank": 1}
# The kinds whose backward function takes the gradient of their first result as [N, C] too.
TAKES_ROWS = frozenset({"linear", "low_rank", "norm", "merge"})
BACKWARD: dict[str, Callable[..., None]] = {
    "linear": _linear_backward,
    "low_rank": _low_rank_backward,
    "update": _add_backward,
    "norm": _norm_backward,
    "glu": _glu_backward,
    "rotary": _rotary_backward,
    "dropout": _dropout_backward,
    "call": _call_backward,
    "add": _add_backward,
    "scale": lambda run, step, d: run.add(step.inputs[0], d[0] * step.options[0]),
    "split": lambda run, step, d: run.add(step.inputs[0], torch.cat(_filled(run, step, d), -1)),
    "heads": _reshape_backward,
    "swap": lambda run, step, d: run.add(step.inputs[0], d[0].transpose(1, 2)),
    "merge": _reshape_backward,
    "rows": _reshape_backward,
    "batch": _reshape_backward,
}
