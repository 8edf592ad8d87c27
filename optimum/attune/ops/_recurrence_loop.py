"""What the recurrences' references share: each is one token's step, run by a loop over tokens."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends.base import state_dtype

State = tuple[Tensor, ...]
Step = Callable[..., tuple[Tensor, State]]  # (state, *one token of each input) -> (output, next state)


def zero_state(first: Tensor, cu_seqlens: Tensor | None, *sizes: int) -> Tensor:
    sequences = first.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return first.new_zeros(sequences, *sizes, dtype=state_dtype(first.dtype))


def over_tokens(
    step: Step, state: State, inputs: State, like_out: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, State]:
    """Run `step` over each sequence. `like_out` stands for the output where there is no token."""
    tokens = list(zip(*(x.to(state[0].dtype).unbind(dim=1) for x in inputs), strict=True))
    spans: Any = [(slice(None), (0, len(tokens)))]
    if cu_seqlens is not None:
        spans = [(slice(n, n + 1), span) for n, span in enumerate(itertools.pairwise(cu_seqlens.tolist()))]
    outs, finals = [], []
    for rows, (start, end) in spans:
        current = tuple(part[rows] for part in state)
        for token in tokens[start:end]:
            out, current = step(current, *token)
            outs.append(out)
        finals.append(current)
    out = torch.stack(outs, dim=1).to(like_out.dtype) if outs else like_out * 0
    return out, tuple(torch.cat(parts) for parts in zip(*finals, strict=True))
