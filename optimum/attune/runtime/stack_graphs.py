"""A stack of layers as two graphs, one forward and one backward, behind one autograd node."""

import contextlib
import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _compat
from . import graphs

Place = tuple[dict[str, Any], str]


class StackCall(NamedTuple):
    """`run(*tensors)` is the ordinary path. It returns the hidden state, and may add what else its caller keeps."""

    run: Callable[..., Sequence[Tensor]]
    tensors: Sequence[Tensor]  # Only the first may need a gradient.
    places: Sequence[Place]  # of the parameters that train
    redraws: bool  # Its backward pass draws the forward pass's random numbers again.
    tokens: int  # Any after these only ride along, and get no gradient.

    def trains(self) -> bool:
        return torch.is_grad_enabled() and (bool(self.places) or self.tensors[0].requires_grad)

    @contextlib.contextmanager
    def on_stand_ins(self, first: Tensor, are_views: bool = False) -> Iterator[list[Tensor]]:
        """Leaves on the same memory. Nobody's hooks see their gradients, and no other stream waits for them."""
        originals = [held[name] for held, name in self.places]
        twins = {id(it): it.view_as(it) if are_views else nn.Parameter(it.detach()) for it in originals}
        try:
            for (held, name), it in zip(self.places, originals, strict=True):
                held[name] = twins[id(it)]
            first = first.view_as(first) if are_views else first.detach().requires_grad_(self.tensors[0].requires_grad)
            yield [first, *twins.values()]
        finally:
            for (held, name), it in zip(self.places, originals, strict=True):
                held[name] = it

    def sources(self) -> list[Tensor]:
        """What those leaves stand for."""
        return [self.tensors[0], *{id(it): it for it in [held[name] for held, name in self.places]}.values()]


def backward(
    outputs: Sequence[Tensor], d_outputs: Sequence[Tensor | None], leaves: list[Tensor], create_graph: bool = False
) -> list[Any]:
    used, seeds = zip(*(it for it in zip(outputs, d_outputs, strict=False) if it[1] is not None), strict=True)
    with torch.autocast(outputs[0].device.type, enabled=False), torch.autograd.set_multithreading_enabled(False):
        if not create_graph:  # Reentrant checkpointing allows no other way.
            torch.autograd.backward(used, seeds)
            return [it.grad for it in leaves]
        wanted = [it for it in leaves if it.requires_grad]
        found = iter(torch.autograd.grad(used, wanted, seeds, create_graph=True, allow_unused=True))
    return [next(found) if it.requires_grad else None for it in leaves]


class Lane:
    """Recordings of several sizes that share their memory, which so belongs to one pass at a time.

    The first is the largest, so that the others fit into its blocks.
    """

    def __init__(self, tokens: int, device: torch.device) -> None:
        self.tokens, self.device, self.pool = tokens, device, graphs.new_pool(device)
        self.recordings: dict[Hashable, StackRecording] = {}
        self._buffers: dict[Hashable, Tensor] = {}
        self._owner: Callable[[], object] = lambda: None
        self._lock = threading.Lock()

    def buffer(self, name: Hashable, like: Tensor) -> Tensor:
        key, size = (name, like.dtype), like.numel()
        if key not in self._buffers or len(self._buffers[key]) < size:
            self._buffers[key] = torch.empty(size, dtype=like.dtype, device=self.device)
        return self._buffers[key][:size].view(like.shape)

    def claim(self) -> "Claim | None":
        with self._lock:
            if self._owner() is not None:
                return None
            claim = Claim(self)
            self._owner = weakref.ref(claim)
        return claim


class Claim:
    """A lane is taken for as long as this lives: until the backward pass, or until none can follow."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane


class Results(NamedTuple):
    outputs: Sequence[Tensor]
    gradients: Sequence[Tensor | None]


class StackRecording:
    """Its results lie in the lane's pool, and are copied out as soon as a replay has made them."""

    def __init__(self, call: StackCall, lane: Lane, counts: Counter[Any]) -> None:
        """`counts` is what the ordinary path adds to."""
        self.inputs = [lane.buffer(("input", at), it).copy_(it.detach()) for at, it in enumerate(call.tensors)]
        self.gradients: list[Tensor | None] = []
        found: list[Tensor] = []

        def backward_pass() -> None:
            backward(found, [self.d_output], leaves)
            if call.redraws:  # A graph that ends where it began would not be told where that is.
                torch.rand(1, device=lane.device)

        before = counts.copy()
        try:
            with call.on_stand_ins(self.inputs[0]) as leaves:
                tensors = leaves[0], *self.inputs[1:]
                self._forward = graphs.capture(lambda: found.extend(call.run(*tensors)), lane.device, lane.pool)
                self.outputs = [graphs.lent(it) for it in found]
                if call.trains():
                    self.d_output = lane.buffer("d_output", found[0])
                    self._backward = graphs.capture(backward_pass, lane.device, lane.pool)
                    self.gradients = [None if it.grad is None else graphs.lent(it.grad) for it in leaves]
            self.counts = counts - before
        finally:
            counts.subtract(counts - before)
        self.is_used = [it is not None or not at for at, it in enumerate(self.gradients)]

    def forward(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        graphs.copy_all(self.inputs, tensors)
        self._forward()
        return tuple([it.clone() for it in self.outputs])

    def backward(self, d_output: Tensor) -> list[Tensor | None]:
        self.d_output.copy_(d_output)
        self._backward()
        found = [it for it in self.gradients if it is not None]
        copies: dict[int, Tensor] = {}
        for dtype in {it.dtype for it in found}:  # One call allocates and fills all of a dtype.
            alike = [it for it in found if it.dtype is dtype]
            copies.update(zip(map(id, alike), _compat.foreach_mul(alike, 1.0), strict=True))
        return [copies.get(id(it)) for it in self.gradients]

    def __call__(self, call: StackCall, claim: Claim) -> Sequence[Tensor]:
        state = graphs.random_state(claim.lane.device) if self.gradients else None
        with torch.no_grad():  # First, so that the device works while a node with hundreds of inputs is built.
            outputs = self.forward(call.tensors)
        if not self.gradients:
            return outputs
        sources = [it for it, is_used in zip(call.sources(), self.is_used, strict=True) if is_used]
        return _Replayed.apply(self, call, claim, (state, outputs), *sources)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: StackRecording, call: StackCall, claim: Claim, ran: Any, *sources: Tensor) -> Any:
        """`ran` has the generator's state before the replay, and the replay's outputs."""
        device, (ctx.state, outputs) = claim.lane.device, ran
        ctx.recording, ctx.claim, ctx.is_used = recording, claim, recording.is_used
        ctx.call = call._replace(tensors=call.tensors[1:])
        ctx.autocast = torch.autocast(
            device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        )
        ctx.save_for_backward(*sources)  # So that an edit of a weight in between is refused, as on stock.
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *d_outputs: Any) -> tuple[Tensor | None, ...]:
        first, recording, claim = ctx.saved_tensors[0], ctx.recording, ctx.claim
        ctx.recording = ctx.claim = None
        if all(it is None for it in d_outputs):
            return (None,) * len(ctx.needs_input_grad)
        create_graph, is_hidden_alone = torch.is_grad_enabled(), all(it is None for it in d_outputs[1:])
        if claim is not None and is_hidden_alone and not create_graph:
            with graphs.forked_generator(first.device, ctx.state) if ctx.call.redraws else contextlib.nullcontext():
                found = recording.backward(d_outputs[0])
        else:  # A second backward pass, one through the cache, or one to differentiate: the ordinary path runs again.
            call = ctx.call._replace(tensors=(first, *ctx.call.tensors))
            with torch.enable_grad(), call.on_stand_ins(first, create_graph) as leaves:
                with graphs.forked_generator(first.device, ctx.state), ctx.autocast:
                    outputs = call.run(leaves[0], *call.tensors[1:])
                found = backward(outputs, d_outputs, leaves, create_graph)
        return None, None, None, None, *(it for it, is_used in zip(found, ctx.is_used, strict=True) if is_used)


def ordinary_results(call: StackCall) -> tuple[Results, int]:
    """With a fixed gradient of the hidden state. Also the bytes that the forward pass keeps."""
    device = call.tensors[0].device
    with graphs.forked_generator(device), call.on_stand_ins(call.tensors[0]) as leaves:
        before = graphs.allocated(device)
        outputs = call.run(leaves[0], *call.tensors[1:])
        kept = graphs.allocated(device) - before
        gradients = backward(outputs, [_probe(outputs[0], call.tokens)], leaves) if call.trains() else []
    return Results([it.detach() for it in outputs], gradients), kept


@torch.no_grad()
def agrees(recording: StackRecording, call: StackCall, expected: Results) -> bool:
    device = call.tensors[0].device
    with graphs.forked_generator(device):
        found: list[Any] = list(recording.forward(call.tensors))
    if expected.gradients:
        with graphs.forked_generator(device):
            found += recording.backward(_probe(found[0], call.tokens))
    pairs = [it for it in zip(found, (*expected.outputs, *expected.gradients), strict=True) if it[1] is not None]
    count = len(expected.outputs)
    return all(graphs.are_close(*zip(*part, strict=True)) for part in (pairs[:count], pairs[count:]) if part)


def _probe(hidden: Tensor, tokens: int) -> Tensor:
    """Small enough for float16, and drawn from no generator."""
    numbers = torch.arange(hidden.numel(), device=hidden.device).remainder(1009).float()
    numbers[tokens * hidden.shape[2:].numel() :] = 0
    return (numbers.square().sin() / math.sqrt(hidden.shape[1])).view(hidden.shape).to(hidden.dtype)
