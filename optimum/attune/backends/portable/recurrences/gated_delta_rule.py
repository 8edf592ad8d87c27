"""The gated delta rule in shapes that no tensor's values decide. All but its walk takes every chunk at once."""

import torch
from torch import Tensor

from ...kernels.recurrence import Recurrence, Tensors
from .chunks import Chunks, PackedChunks
from .delta_chunks import DeltaChunks, Restart

CHUNK = 64
HEAD_AXES = (2, 2, 2, 2, 2)


def _chunked(chunks: Chunks, x: Tensor, like_state: Tensor) -> Tensor:
    """`[B, T, heads, ..]` as `[chunks, B * Hv, C, D]`."""
    batch, heads = x.shape[0], x.shape[2]
    x = chunks.pad(x).reshape(batch, chunks.count, chunks.size, heads, 1, -1).to(like_state.dtype)
    x = x.expand(-1, -1, -1, -1, like_state.shape[1] // heads, -1)
    return x.permute(1, 0, 3, 4, 2, 5).contiguous().flatten(1, 3)


def _unchunked(chunks: Chunks, x: Tensor, like: Tensor) -> Tensor:
    """With the shape of `like`. Value heads that share one of its heads are summed."""
    x = x.unflatten(1, (like.shape[0], like.shape[2], -1))
    x = x.sum(dim=3) if x.shape[3] > 1 else x.squeeze(3)
    return chunks.unpad(x.permute(1, 0, 3, 2, 4).flatten(1, 2)).reshape(like.shape)


def _restart(chunks: Chunks, states: Tensor, back: bool) -> Restart | None:
    if not isinstance(chunks, PackedChunks):
        return None
    edges = (chunks.last_chunk if back else chunks.first_chunk).index_select(0, chunks.owner)
    is_edge = (edges == torch.arange(chunks.count, dtype=edges.dtype, device=edges.device)).unbind()
    own = states.index_select(0, chunks.owner).unbind()
    return lambda index, state: torch.where(is_edge[index], own[index], state)


def _first(chunks: Chunks, states: Tensor) -> Tensor:
    return states[0] if isinstance(chunks, PackedChunks) else states.flatten(0, 1)


def _last(chunks: Chunks, states: list[Tensor], like: Tensor, back: bool) -> Tensor:
    """Each sequence's state where the walk leaves it."""
    if isinstance(chunks, PackedChunks):
        return torch.stack(states).index_select(0, chunks.first_chunk if back else chunks.last_chunk)
    return states[0 if back else -1].view(like.shape)


def _walked(call: Recurrence, chunks: Chunks) -> tuple[DeltaChunks, list[Tensor]]:
    (initial,) = call.state
    q, k, v, g, beta = (_chunked(chunks, x, initial) for x in call.inputs)
    rule = DeltaChunks(q, k, v, g, beta, call.scale, normalizes=bool(call.flags))
    return rule, rule.walk(_first(chunks, initial), _restart(chunks, initial, back=False))


def forward(call: Recurrence, chunks: Chunks) -> Tensors:
    rule, after = _walked(call, chunks)
    return _unchunked(chunks, rule.out(), call.inputs[2]), _last(chunks, after, call.state[0], back=False)


def backward(call: Recurrence, chunks: Chunks, d_out: Tensor, d_final: Tensors) -> Tensors:
    rule, (d_state,) = _walked(call, chunks)[0], d_final
    d_out = _chunked(chunks, d_out, d_state)
    before = rule.walk_back(d_out, _first(chunks, d_state), _restart(chunks, d_state, back=True))
    d_initial = _last(chunks, before, d_state, back=True)
    del before
    return *(_unchunked(chunks, d, x) for d, x in zip(rule.gradients(), call.inputs, strict=True)), d_initial
