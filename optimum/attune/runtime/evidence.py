"""Learns from gradients whether anything reads a model's output at padded positions."""

import functools
import warnings
from collections import Counter, deque
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

CLEAN_PASSES = 2  # backward passes that must leave padding alone before it is skipped
_MOST_PENDING = 256
_WAS_READ = "a gradient reached a padded position"


class _Pass(NamedTuple):
    sides: dict[str, np.ndarray]  # bool [B, T] each: the padding that is watched, by where it lies in its row
    was_skipped: bool
    counts: bool  # If it is clean, that is evidence.
    largest: Tensor  # [B, T]: the float32 bits of each position's largest gradient


def sides_of(padding: np.ndarray, real: np.ndarray) -> dict[str, np.ndarray]:
    """A loss may ignore trailing padding and still score the first token from the padding before it."""
    ends = (real.shape[1] - real[:, ::-1].argmax(1)) * real.any(1)
    precedes = np.arange(real.shape[1]) < ends[:, None]
    sides = {"before": padding & precedes, "after": padding & ~precedes}
    return {name: places for name, places in sides.items() if places.any()}


class Evidence:
    """One base model's. Gradients wait on the device until a later call reads its batch."""

    def __init__(self) -> None:
        self.has_failed = False  # Padding was skipped, and then read.
        self.trusts_head = True  # until a gradient shows that the caller's loss reads more than the head's does
        self._clean: Counter[str] = Counter()
        self._read: set[str] = set()
        self._pending: deque[_Pass] = deque(maxlen=_MOST_PENDING)

    def doubt(self, sides: dict[str, np.ndarray]) -> str | None:
        """Why padding on these sides is not known to go unread."""
        if self.has_failed or not self._read.isdisjoint(sides):
            return _WAS_READ
        if any(self._clean[side] < CLEAN_PASSES for side in sides):
            return "no backward pass has yet shown that padding goes unread"
        return None

    def watch(self, output: Tensor, sides: dict[str, np.ndarray], was_skipped: bool, counts: bool = True) -> None:
        """`output` has a row for each position, in any shape."""
        if sides and output.requires_grad and (was_skipped or not (self.has_failed or self._read >= sides.keys())):
            output.register_hook(functools.partial(self._note, sides, was_skipped, counts))

    def handed_out(self, output: Tensor) -> Tensor:
        """A head's result for its caller, as a view. A square has no gradient at zero, so any use casts doubt."""
        view = output.view_as(output)
        view.register_hook(self._distrust_head)
        return view

    def _distrust_head(self, gradient: Tensor | None) -> None:
        self.trusts_head &= gradient is None

    def _note(self, sides: dict[str, np.ndarray], was_skipped: bool, counts: bool, gradient: Tensor | None) -> None:
        if type(gradient) is Tensor:
            largest = torch.linalg.vector_norm(gradient.detach(), torch.inf, dim=-1).float()
            largest = largest.view(next(iter(sides.values())).shape)
            self._pending.append(_Pass(sides, was_skipped, counts, largest.view(torch.int32)))

    def take_pending(self) -> list[_Pass]:
        return [self._pending.popleft() for _ in range(len(self._pending))]

    def judge(self, passes: list[_Pass], values: list[np.ndarray]) -> None:
        """`values` are those of each pass's `largest`."""
        for (sides, was_skipped, counts, _), bits in zip(passes, values, strict=True):
            largest = bits.astype(np.int32).view(np.float32)
            padding, is_reached = functools.reduce(np.logical_or, sides.values()), largest > 0
            if not (np.isfinite(largest) | padding).all():
                continue  # An overflow, as a loss scaler provokes, spreads everywhere.
            read = {side for side, places in sides.items() if (is_reached & places).any()}
            self._read |= read
            self._clean.update(sides.keys() - read if counts and (is_reached & ~padding).any() else ())
            if read and (was_skipped or not self.trusts_head) and not self.has_failed:
                self.has_failed = True
                warnings.warn(
                    f"{_WAS_READ} that was skipped, so a recent step was computed from zeros there and differs from "
                    "stock's. Padding is no longer skipped. Mask padded positions in your loss, or pass "
                    "skip_padding=False to attune.patch from the start.",
                    stacklevel=2,
                )
