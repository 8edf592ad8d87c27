"""Cuts sequences into equal chunks and carries a state across them, in shapes that no tensor's values decide."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.recurrence import Recurrence

Step = Callable[[Tensor, Tensor, Tensor], Tensor]  # (state, log decay, increment) -> next state


def decay_and_add(state: Tensor, log_decay: Tensor, increment: Tensor) -> Tensor:
    return torch.addcmul(increment, state, log_decay.exp())


class States(NamedTuple):
    """In the direction of the scan."""

    before: Tensor  # [B, chunks, ...]
    after: Tensor  # [B, chunks, ...]
    final: Tensor  # [N, ...]


class Chunks:
    """Each row of the batch is one sequence."""

    def __init__(self, tokens: int, size: int) -> None:
        self.tokens, self.size, self.count = tokens, size, -(-tokens // size)

    def pad(self, x: Tensor) -> Tensor:
        """`[B, T, ...]` as `[B, chunks * size, ...]`, with zeros where there is no token."""
        missing = self.count * self.size - self.tokens
        return torch.cat([x, x.new_zeros(x.shape[0], missing, *x.shape[2:])], dim=1) if missing else x

    def unpad(self, x: Tensor) -> Tensor:
        return x[:, : self.tokens]

    def scan(self, log_decay: Tensor, increments: Tensor, initial: Tensor, step: Step = decay_and_add) -> States:
        """The states from each sequence's start. Both tensors are `[B, chunks, ...]`, and `initial` is `[N, ...]`."""
        return self._scan(log_decay, increments, initial, step, False)

    def scan_back(self, log_decay: Tensor, increments: Tensor, initial: Tensor) -> States:
        """The states from each sequence's end."""
        before, after, final = self._scan(log_decay.flip(1), increments.flip(1), initial, decay_and_add, True)
        return States(before.flip(1), after.flip(1), final)

    def _scan(self, log_decay: Tensor, increments: Tensor, initial: Tensor, step: Step, flipped: bool) -> States:
        log_decay = torch.cat([log_decay[:, :1], log_decay], dim=1)  # The first is never applied.
        states = _running(log_decay, torch.cat([initial[:, None], increments], dim=1), None, step)
        return States(states[:, :-1], states[:, 1:], states[:, -1])


class PackedChunks(Chunks):
    """Each sequence starts a chunk of its own, even an empty one. The last also gets the chunks that are left over."""

    def __init__(self, tokens: int, size: int, cu_seqlens: Tensor) -> None:
        sequences, device = cu_seqlens.shape[0] - 1, cu_seqlens.device
        self.tokens, self.size, self.count = tokens, size, tokens // size + sequences
        bounds = cu_seqlens.int().clamp(0, tokens)
        self.first_chunk = bounds[:-1] // size + torch.arange(sequences, dtype=torch.int32, device=device)
        self.last_chunk = torch.cat([self.first_chunk[1:], bounds.new_full((1,), self.count)]).clamp(min=1) - 1
        self.owner = _owners(self.first_chunk, self.count)
        shift = self.first_chunk * size - bounds[:-1]

        slots = torch.arange(self.count * size, dtype=torch.int32, device=device)
        token = slots.view(self.count, size) - shift.index_select(0, self.owner)[:, None]
        self.is_token = (token < bounds[1:].index_select(0, self.owner)[:, None]).flatten()
        self.token_of_slot = token.flatten().clamp(0, tokens - 1)
        slot = slots[:tokens] + shift.index_select(0, _owners(bounds[:-1], tokens))
        self.slot_of_token = slot.clamp(0, self.count * size - 1)

    def pad(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.token_of_slot).masked_fill(~_along_time(self.is_token, x), 0)

    def unpad(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.slot_of_token)

    def _scan(self, log_decay: Tensor, increments: Tensor, initial: Tensor, step: Step, flipped: bool) -> States:
        owner, last = (
            (self.owner.flip(0), self.count - 1 - self.first_chunk) if flipped else (self.owner, self.last_chunk)
        )
        restarts = _along_time(owner != torch.cat([owner[:1] - 1, owner[:-1]]), increments)
        initial = initial.index_select(0, owner)[None]
        increments = torch.where(restarts, step(initial, log_decay, increments), increments)
        after = _running(log_decay, increments, restarts, step)
        return States(torch.where(restarts, initial, after.roll(1, 1)), after, after[0].index_select(0, last))


def chunks_of(call: Recurrence, largest: int) -> Chunks:
    """Chunks of a power of two tokens: `largest`, or fewer if the average sequence is shorter."""
    batch, tokens = call.inputs[0].shape[:2]
    average = -(-batch * tokens // call.sequences)
    size = min(largest, 1 << (average - 1).bit_length())
    return Chunks(tokens, size) if call.cu_seqlens is None else PackedChunks(tokens, size, call.cu_seqlens)


def _owners(starts: Tensor, length: int) -> Tensor:
    """For each of `length` positions, the last sequence that starts at or before it."""
    marks = starts.new_zeros(length + 1).index_add(0, starts[1:], torch.ones_like(starts[1:]))
    return marks[:length].cumsum(0, dtype=torch.int32)


def _along_time(flags: Tensor, like: Tensor) -> Tensor:
    return flags.view(1, -1, *[1] * (like.ndim - 2))


def _running(log_decay: Tensor, increments: Tensor, restarts: Tensor | None, step: Step) -> Tensor:
    """The state after each entry along axis 1, by joining neighbours: linear work in a logarithmic number of steps."""
    length = increments.shape[1]
    if length == 1:
        return increments

    def advance(states: Tensor, entries: slice) -> Tensor:
        advanced = step(states, log_decay[:, entries], increments[:, entries])
        return advanced if restarts is None else torch.where(restarts[:, entries], increments[:, entries], advanced)

    early, late, rest = slice(0, length - 1, 2), slice(1, None, 2), slice(2, None, 2)
    either = None if restarts is None else restarts[:, early] | restarts[:, late]
    pairs = _running(log_decay[:, early] + log_decay[:, late], advance(increments[:, early], late), either, step)
    if length == 2:
        return torch.cat([increments[:, :1], pairs], dim=1)
    # Joined, and not written into a view, which costs some devices a copy of the whole.
    others = advance(pairs[:, : (length - 1) // 2], rest)
    woven = torch.stack([pairs[:, : others.shape[1]], others], dim=2).flatten(1, 2)
    return torch.cat([increments[:, :1], woven, *([] if length % 2 else [pairs[:, -1:]])], dim=1)
