"""The forward passes of an RWKV-4 block and of its two layers.

A layer that is called by itself with the whole model's state runs transformers' code.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.rwkv.modeling_rwkv import RwkvBlock, RwkvFeedForward, RwkvSelfAttention

from ... import _compat, ops
from ...backends.registry import use_backend
from ..state import STATE
from .documents import wkv4_by_document
from .state import Carry

RWKV4 = "rwkv4"  # the name of the report's entries, and of the setting that a patched model and its head have

_block_without_checkpoint = inspect.unwrap(RwkvBlock.forward)


def attention_forward(
    self: RwkvSelfAttention, hidden: Tensor, state: Any = None, use_cache: bool = False
) -> tuple[Tensor, Any]:
    carry = Carry(backend=getattr(self, STATE).options.backend) if state is None else state
    if not isinstance(carry, Carry):
        return RwkvSelfAttention.forward(self, hidden, state, use_cache)
    previous, last = carry.layout.shift(hidden, carry.tensors[1])
    key = self.key(_mix(previous, hidden, self.time_mix_key))
    value = self.value(_mix(previous, hidden, self.time_mix_value))
    gate = self.receptance(_mix(previous, hidden, self.time_mix_receptance)).sigmoid()
    if not torch.compiler.is_compiling() and _compat.current_graph_task_id() != -1:
        with use_backend(carry.backend):  # A checkpoint recomputes as its forward pass ran, whatever is open now.
            average, sums = _weighted_average(self, key, value, carry)
    else:
        average, sums = _weighted_average(self, key, value, carry)
    if carry.wanted:
        state = carry.holding((carry.tensors[0], last, *sums))
    return _project(self.output, gate, average, carry.scale), state


def feed_forward_forward(self: RwkvFeedForward, hidden: Tensor, state: Any = None) -> tuple[Tensor, Any]:
    carry = Carry() if state is None else state
    if not isinstance(carry, Carry):
        return RwkvFeedForward.forward(self, hidden, state)
    previous, last = carry.layout.shift(hidden, carry.tensors[0])
    active = self.key(_mix(previous, hidden, self.time_mix_key)).relu()
    value = _project(self.value, active, active, carry.scale)
    gate = self.receptance(_mix(previous, hidden, self.time_mix_receptance)).sigmoid()
    if carry.wanted:
        state = carry.holding((last, *carry.tensors[1:]))
    return gate * value, state


def block_forward(
    self: RwkvBlock, hidden: Tensor, state: Any = None, use_cache: bool = False, output_attentions: bool = False
) -> tuple[Tensor, Any, Tensor | None]:
    if not checkpoints_state(self, state):
        return RwkvBlock.forward(self, hidden, state=state, use_cache=use_cache, output_attentions=output_attentions)

    # A reentrant checkpoint differentiates only tensors that are its direct arguments and results.
    def flat(hidden: Tensor, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, carry, attention = _block_without_checkpoint(
            self, hidden, state.holding(tensors), use_cache, output_attentions
        )
        return hidden, attention, *carry.tensors

    checkpoint: Any = getattr(self, _compat.CHECKPOINT)
    results: Any = checkpoint(flat, hidden, *state.tensors) if torch.is_grad_enabled() else flat(hidden, *state.tensors)
    return results[0], state.holding(results[2:]), results[1]


def checkpoints_state(block: nn.Module, state: object) -> bool:
    """Whether `block_forward` sets up the checkpoint, because a state goes through it."""
    return block.training and getattr(block, "gradient_checkpointing", False) and getattr(state, "wanted", False)


def _mix(previous: Tensor, current: Tensor, weight: Tensor) -> Tensor:
    return torch.lerp(previous, current, weight if weight.dtype == current.dtype else weight.to(current.dtype))


def _weighted_average(layer: RwkvSelfAttention, key: Tensor, value: Tensor, carry: Carry) -> tuple[Tensor, Any]:
    decay = layer.time_decay if layer.time_decay.dtype == torch.float64 else layer.time_decay.float()
    inputs = key, value, -decay.exp(), layer.time_first
    options: dict[str, Any] = {"output_final_state": carry.wanted, "backend": carry.backend}
    if carry.cu_seqlens is not None:
        return wkv4_by_document(*inputs, carry.cu_seqlens, carry.layout.real, **options)
    sums: Any = None if carry.tensors[2] is None else carry.tensors[2:]
    return ops.wkv4(*inputs, initial_state=sums, key_mask=carry.layout.real, **options)


def _project(projection: nn.Module, first: Tensor, second: Tensor, scale: float) -> Tensor:
    """`scale * projection(first * second)`. In float16 the scale goes in first, or the result would overflow."""
    if scale == 1.0:
        return projection(first * second)
    if second.dtype != torch.float16:
        return projection(first * second) * scale
    scaled = first * (second * scale)
    result = projection(scaled)
    if any(getattr(part, "bias", None) is not None for part in projection.modules()):
        # An adapter's bias has escaped the scale. It is what the projection makes of zeros.
        return result.sub(projection(torch.zeros_like(scaled[:, :1])), alpha=1 - scale)
    return result
