"""Turns a recurrence's forward and backward kernels into `torch.library` operations that compilers can cross."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..base import OPERATIONS, Backend, state_dtype
from .observers import unobserved
from .refusals import second_derivative_refusal
from .table import add_kernels, kernels_of

Tensors = tuple[Tensor, ...]


class Recurrence(NamedTuple):
    """One call's arguments, checked and with no empty axis. Tensors may have any strides."""

    operation: str
    inputs: Tensors  # the operation's positional arguments
    state: Tensors  # the parts of the initial state, in `state_dtype`; none if it is not given
    key_mask: Tensor | None  # bool [B, T]
    cu_seqlens: Tensor | None  # int32 or int64 [N + 1]
    scale: float
    output_final_state: bool
    trains: bool  # whether a backward pass may follow
    flags: str = ""  # the names of the operation's bool options that are True, with spaces between

    @property
    def sequences(self) -> int:
        return self.inputs[0].shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that the operation declares, as its reference takes them."""
        values = {"scale": self.scale, "key_mask": self.key_mask}
        return {name: values.get(name, name in self.flags.split()) for name in OPERATIONS[self.operation].options}

    def empty_out(self) -> Tensor:
        return self.inputs[0].new_empty(OPERATIONS[self.operation].out_shape(*self.inputs))

    def empty_state(self) -> Tensors:
        """Room for a state, or for its gradient."""
        first, shapes = self.inputs[0], OPERATIONS[self.operation].state_shapes(*self.inputs)
        sequences, dtype = self.sequences, state_dtype(first.dtype)
        return tuple([first.new_empty(sequences, *shape, dtype=dtype) for shape in shapes])


class Kernels(Protocol):
    """One recurrence on one backend; a module will do. Every tensor that they return is new and contiguous."""

    def empty_kept(self, call: Recurrence) -> Tensors:
        """Room for what `forward` keeps when the call trains. Sizes may be symbolic, and tensors have no values."""

    def forward(self, call: Recurrence) -> tuple[Tensor, Tensors, Tensors]:
        """Return the output, the final state's parts if the call asks, and what is kept if it trains."""

    def backward(self, call: Recurrence, kept: Tensors, d_out: Tensor, d_final: Tensors) -> Tensors:
        """Return the gradients of `call.inputs + call.state`, each in its dtype. `d_final` has every part or none."""


def recurrence_method(backend: str, operation: str, kernels: Kernels | str) -> Callable[..., tuple[Tensor, Any]]:
    """The named backend's method for a `RecurrentOperation`. A string is the name of the kernels' module."""
    add_kernels(backend, operation, kernels)

    def recurrence(
        self: Backend, *inputs: Tensor, initial_state: Any, output_final_state: bool, cu_seqlens: Tensor | None,
        scale: float = 1.0, key_mask: Tensor | None = None, **switches: bool,
    ) -> tuple[Tensor, Any]:  # fmt: skip
        parts = len(OPERATIONS[operation].state)
        state = () if initial_state is None else (initial_state,) if parts == 1 else initial_state
        tensors = inputs + state
        trains = torch.is_grad_enabled() and any([x.requires_grad for x in tensors])  # noqa: C419
        flags = " ".join([name for name, on in switches.items() if on]) if switches else ""
        options = (key_mask, cu_seqlens, scale, output_final_state, trains, flags)
        if not unobserved(*tensors):
            results = _forward_op(backend, operation, list(inputs), list(state), *options)
            out, final = results[0], tuple(results[1 : 1 + parts])
        elif trains:
            results = _apply_directly(backend, Recurrence._make((operation, inputs, state, *options)), *tensors)
            out, final = results[0], results[1:]
        else:
            call = Recurrence._make((operation, inputs, state, *options))
            out, final, _ = kernels_of(backend, operation).forward(call)
        return out, None if not output_final_state else final[0] if parts == 1 else tuple(final)

    return recurrence


_CALL_SCHEMA = (
    "str operation, Tensor[] inputs, Tensor[] state, Tensor? key_mask, Tensor? cu_seqlens, float scale, "
    "bool output_final_state, bool trains, str flags"
)
# Inductor's disk cache knows these by name alone, so a change to what any backend keeps needs new names.
torch.library.define("attune::recurrence_forward", f"(str backend, {_CALL_SCHEMA}) -> Tensor[]")
torch.library.define(
    "attune::recurrence_backward",
    f"(str backend, Tensor[] kept, Tensor d_out, Tensor[] d_final, {_CALL_SCHEMA}) -> Tensor[]",
)
_forward_op = torch.ops.attune.recurrence_forward.default
_backward_op = torch.ops.attune.recurrence_backward.default


def _call(operation: str, inputs: Sequence[Tensor], state: Sequence[Tensor], *options: Any) -> Recurrence:
    return Recurrence(operation, tuple(inputs), tuple(state), *options)


@torch.library.impl("attune::recurrence_forward", "default")
def _forward(backend: str, *fields: Any) -> list[Tensor]:
    call = _call(*fields)
    out, final, kept = kernels_of(backend, call.operation).forward(call)
    return [out, *final, *kept]


@torch.library.register_fake("attune::recurrence_forward")
def _forward_shapes(backend: str, *fields: Any) -> list[Tensor]:
    call = _call(*fields)
    final = call.empty_state() if call.output_final_state else ()
    kept = kernels_of(backend, call.operation).empty_kept(call) if call.trains else ()
    return [call.empty_out(), *final, *kept]


@torch.library.impl("attune::recurrence_backward", "default")
def _backward(backend: str, kept: list[Tensor], d_out: Tensor, d_final: list[Tensor], *fields: Any) -> list[Tensor]:
    call = _call(*fields)
    return list(kernels_of(backend, call.operation).backward(call, tuple(kept), d_out, tuple(d_final)))


@torch.library.register_fake("attune::recurrence_backward")
def _backward_shapes(
    backend: str, kept: list[Tensor], d_out: Tensor, d_final: list[Tensor], *fields: Any
) -> list[Tensor]:
    call = _call(*fields)
    return [x.new_empty(x.shape) for x in call.inputs + call.state]


def _save(ctx: Any, backend: str, call: Recurrence, kept: Sequence[Tensor]) -> None:
    ctx.backend, ctx.operation, ctx.options = backend, call.operation, call[5:]
    ctx.ends = len(call.inputs), len(call.inputs) + len(call.state)
    ctx.save_for_backward(call.key_mask, call.cu_seqlens, *call.inputs, *call.state, *kept)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_results: Sequence[Tensor | None]) -> Sequence[Tensor]:
    """The gradients of the inputs and the initial state, from those of the output and the final state."""
    key_mask, cu_seqlens, *saved = ctx.saved_tensors
    inputs_end, state_end = ctx.ends
    call = _call(ctx.operation, saved[:inputs_end], saved[inputs_end:state_end], key_mask, cu_seqlens, *ctx.options)
    kept = tuple(saved[state_end:])
    d_out = call.empty_out().zero_() if d_results[0] is None else d_results[0]
    given = d_results[1 : 1 + len(OPERATIONS[call.operation].state)] if call.output_final_state else ()
    d_final = tuple([part for part in given if part is not None])
    if 0 < len(d_final) < len(given):
        pairs = zip(given, call.empty_state(), strict=True)
        d_final = tuple(empty.zero_() if part is None else part for part, empty in pairs)
    if unobserved(d_out, *d_final, *saved) and not torch.is_grad_enabled():
        return kernels_of(ctx.backend, call.operation).backward(call, kept, d_out, d_final)
    fields = (call.operation, list(call.inputs), list(call.state), *call[3:])
    return _backward_op(ctx.backend, list(kept), d_out, list(d_final), *fields)


class _DirectRecurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, call: Recurrence, *differentiable: Tensor) -> Tensors:
        out, final, kept = kernels_of(backend, call.operation).forward(call)
        _save(ctx, backend, call, kept)
        return out, *final

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, d_results)


# `Function.apply` without its Python half, which only serves the transforms that `reasons` rules out.
_apply_directly = super(torch.autograd.Function, _DirectRecurrence).apply


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    call = _call(*inputs[1:])
    kept = output[1 + len(OPERATIONS[call.operation].state) * call.output_final_state :]
    _save(ctx, inputs[0], call, kept)
    ctx.mark_non_differentiable(*kept)


def _gradients_of_op(ctx: Any, d_results: list[Tensor | None]) -> tuple[Any, ...]:
    found = list(_gradients(ctx, d_results))
    return None, None, found[: ctx.ends[0]], found[ctx.ends[0] :], None, None, None, None, None, None


_refuse_second_derivative = second_derivative_refusal("the recurrences' kernels", "backend='reference'")
torch.library.register_autograd("attune::recurrence_forward", _gradients_of_op, setup_context=_save_for_op)
torch.library.register_autograd("attune::recurrence_backward", _refuse_second_derivative)
