"""What the recurrences share: checking shapes and states, and the call to one backend."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import registry
from ..backends.recurrence_kernels import state_dtype
from ._checks import FLOAT_DTYPES, MAX_LENGTH, autocast_is_on, check_tensor, finite_float, is_transformed
from ._packing import checked_cu_seqlens

StateAxes = dict[str, dict[str, int]]  # By part, the axes after N. A state with one part is a bare tensor.


def checked_values(**tensors: Tensor) -> Sequence[Tensor]:
    """The tensors that share the output's dtype. Under autocast, where a layer's results differ, the widest."""
    for name, x in tensors.items():
        check_tensor(name, x, FLOAT_DTYPES)
    (first_name, first), *others = tensors.items()
    for name, x in others:
        if x.dtype != first.dtype:
            if not autocast_is_on(first.device.type):
                raise TypeError(f"{name} must have the dtype of {first_name}, {first.dtype}, got {x.dtype}")
            widest = functools.reduce(torch.promote_types, [it.dtype for it in tensors.values()])
            return [it.to(widest) for it in tensors.values()]
    return list(tensors.values())


def checked_shape(name: str, x: Tensor, first: Tensor, **axes: int | None) -> torch.Size:
    """The shape of a float tensor beside `first`. An axis given as None is free, but only B and T may be empty."""
    check_tensor(name, x, FLOAT_DTYPES, first.device)
    shape = x.shape
    if len(shape) == len(axes):
        for size, (axis, wanted) in zip(shape, axes.items(), strict=True):
            if (axis not in "BT" and size == 0) if wanted is None else size != wanted:
                break
        else:
            return shape
    sizes = ", ".join(axis if wanted is None else f"{axis}={wanted}" for axis, wanted in axes.items())
    hint = "; only B and T may be 0" if 0 in shape else ""
    raise ValueError(f"{name} must have shape [{sizes}], got {list(shape)}{hint}")


def checked_scale(scale: float | None, key_dim: int) -> float:
    return operator.index(key_dim) ** -0.5 if scale is None else finite_float("scale", scale)


def _checked_state(state: Any, axes: StateAxes, sequences: int, first: Tensor) -> tuple[Tensor, ...]:
    if len(axes) == 1:
        state = (state,)
    elif not isinstance(state, (tuple, list)) or len(state) != len(axes):
        got = f"{len(state)} items" if isinstance(state, (tuple, list)) else type(state).__name__
        raise TypeError(f"initial_state must be a tuple of tensors ({', '.join(axes)}), got {got}")
    for part, (name, sizes) in zip(state, axes.items(), strict=True):
        checked_shape(f"initial_state's {name}" if name else "initial_state", part, first, N=sequences, **sizes)
    dtype = state_dtype(first.dtype)
    return tuple([part if part.dtype == dtype else part.to(dtype) for part in state])


def run(
    operation: str,
    inputs: tuple[Tensor, ...],
    head_sizes: tuple[int, int],
    state_axes: StateAxes,
    initial_state: Any,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
    backend: str | None,
    options: dict[str, Any],
) -> Any:
    """Check the rest of a call whose `inputs` are checked, and run it."""
    first = inputs[0]
    device, (batch, tokens) = first.device, first.shape[:2]
    if tokens > MAX_LENGTH:
        raise ValueError(f"the sequence has {tokens} tokens; the limit is {MAX_LENGTH}")
    if not isinstance(output_final_state, bool):
        raise TypeError(f"output_final_state must be True or False, got {type(output_final_state).__name__}")
    if (key_mask := options.get("key_mask")) is not None:
        check_tensor("key_mask", key_mask, (torch.bool,), device)
        if key_mask.shape != (batch, tokens):
            raise ValueError(f"key_mask must have shape [B, T] = {[batch, tokens]}, got {list(key_mask.shape)}")
    if cu_seqlens is not None:
        cu_seqlens = checked_cu_seqlens(cu_seqlens, batch, tokens, device)
    state: tuple[Tensor, ...] = ()
    if initial_state is not None:
        sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
        state = _checked_state(initial_state, state_axes, sequences, first)
        initial_state = state if len(state) > 1 else state[0]

    features = (
        "" if initial_state is None else "initial_state",
        "final_state" if output_final_state else "",
        "" if cu_seqlens is None else "cu_seqlens",
        "" if key_mask is None else "key_mask",
        "grouped_heads" if inputs[1].shape[2] != first.shape[2] else "",
        "one_token" if tokens == 1 else "",
        "backward" if torch.is_grad_enabled() and any([x.requires_grad for x in inputs + state]) else "",  # noqa: C419
        "transformed" if is_transformed() else "",
    )
    # Head sizes choose the kernel, so torch.compile must not treat them as symbols.
    fields = (operation, device, first.dtype, operator.index(head_sizes[0]), operator.index(head_sizes[1]))
    chosen = registry.select(fields, features, backend)
    if batch == 0 or tokens == 0:
        chosen = registry.REFERENCE  # Nothing to compute, but the results must stay in the autograd graph.
    method = getattr(chosen, operation)
    options.update(initial_state=initial_state, output_final_state=output_final_state, cu_seqlens=cu_seqlens)
    if autocast_is_on(device.type):
        with torch.autocast(device.type, enabled=False):
            return method(*inputs, **options)
    return method(*inputs, **options)
