"""Keeps the passes that ran since the last optimizer step. It never waits for a device."""

import contextlib
import itertools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from . import values
from .conditions import Conditions
from .finite import norm_dtype
from .step import Backward, Forward, Step
from .wrappers import bare, is_sharded, plain_name

# For one step. A loss computed outside a language model sends back a gradient as large as the logits.
KEPT_GRADIENT_BYTES = 256 * 2**20
REPLAYING = ContextVar("replaying", default=False)


@dataclass
class _Call:
    """A forward pass. Only its autograd graph holds it, until a backward pass shows that it belongs to a step."""

    forward: Forward
    tensors: dict[str, Tensor] = field(default_factory=dict)
    gap: str | None = None


class _Tap(torch.autograd.Function):
    """An alias of an output. Unlike a hook on the output, it gets no gradient from the model's own uses of it."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, receive: Callable[[Tensor], None]) -> Tensor:
        ctx.receive = receive
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is not None:
            ctx.receive(gradient)
        return gradient, None


class _Hook:
    """A module's hook that does nothing in a copy or a pickle of the module."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._function = function

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Hook, ()

    @torch.compiler.disable
    def __call__(self, *arguments: Any) -> Any:
        return self._function and self._function(*arguments)


class Recorder:
    def __init__(self, model: nn.Module) -> None:
        # A compiled wrapper's own hooks run outside its graph. DDP's run before it has moved the inputs.
        self._hooked = model.module if isinstance(model, DistributedDataParallel) else model
        self._parameters = {plain_name(name): x for name, x in bare(model).named_parameters()}
        self._conditions = Conditions(bare(model))
        self._clock = itertools.count()
        self._running: _Call | None = None
        self._task: int | None = None
        self.forget()

    def attach(self, stack: contextlib.ExitStack) -> None:
        before = self._hooked.register_forward_pre_hook(_Hook(self._before), prepend=True, with_kwargs=True)
        stack.enter_context(before)
        stack.enter_context(self._hooked.register_forward_hook(_Hook(self._after)))
        stack.callback(self.forget)

    def forget(self) -> None:
        self._calls: dict[int, _Call] = {}
        self._backwards: dict[tuple[int, int], tuple[int, Backward]] = {}
        self._gradients: dict[str, Tensor] = {}
        self._room = KEPT_GRADIENT_BYTES

    @property
    def gap(self) -> str | None:
        if not self._calls:
            return "no backward pass went through a call of the watched module: call it, not its `forward` or its parts"
        return next((call.gap for call in self._calls.values() if call.gap), None)

    @property
    def uses_float16(self) -> bool:
        return any(call.forward["conditions"]["autocast"] == "float16" for call in self._calls.values())

    def step(self) -> Step:
        timed: dict[int, Forward | Backward] = {time: call.forward for time, call in self._calls.items()}
        timed.update(self._backwards.values())
        tensors = {key: x for call in self._calls.values() for key, x in call.tensors.items()} | self._gradients
        trainable = [name for name, parameter in self._parameters.items() if parameter.requires_grad]
        return Step([timed[time] for time in sorted(timed)], tensors, trainable, self.gap)

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if module is not self._hooked:  # DataParallel's replicas share the hooks.
            return
        self._running = None
        if not torch.is_grad_enabled() or REPLAYING.get() or torch._C._are_functorch_transforms_active():
            return
        time = next(self._clock)
        call = self._running = _Call(Forward(kind="forward", id=time, inputs=None, conditions={}))
        call.forward["conditions"] = self._conditions.capture(call.tensors, str(time))
        try:
            call.forward["inputs"] = values.encode((args, kwargs), call.tensors, f"{time}.input")
        except values.Unsaveable as what:
            call.gap = f"the model was given {what}, which cannot be saved without pickle"

    def _after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        call, self._running = self._running, None
        if call is None:
            return None
        aliases: dict[int, tuple[Tensor, Tensor]] = {}

        def tapped(path: str, tensor: Tensor) -> Tensor:
            if not (tensor.requires_grad and values.is_plain(tensor)):
                return tensor
            if id(tensor) not in aliases:  # The tensor is held, so that its id is not used again.
                aliases[id(tensor)] = tensor, _Tap.apply(tensor, partial(self._receive, call, path))
            return aliases[id(tensor)][1]

        return values.replace_outputs(output, tapped)

    def _receive(self, call: _Call, path: str, gradient: Tensor) -> None:
        task, of = torch._C._current_graph_task_id(), call.forward["id"]
        # The loop threw earlier passes away if no gradient is left. FSDP holds unreduced ones out of sight.
        if task != self._task and not any(x.grad is not None or is_sharded(x) for x in self._parameters.values()):
            self.forget()
        self._task, self._calls[of] = task, call
        fresh = next(self._clock), Backward(kind="backward", of=of, gradients={}, norms={})
        time, backward = self._backwards.setdefault((task, of), fresh)
        key, gradient = f"{time}.{path}", gradient.detach()
        gradient = gradient.to_dense() if gradient.is_sparse else gradient
        if gradient.nbytes <= self._room or gradient.numel() == 1:
            self._room -= gradient.nbytes
            backward["gradients"][path], self._gradients[key] = key, gradient.clone()
        else:
            backward["norms"][path] = key
            self._gradients[key] = torch.linalg.vector_norm(gradient, dtype=norm_dtype(gradient.dtype))
