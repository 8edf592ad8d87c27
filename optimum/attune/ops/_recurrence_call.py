"""What the recurrences share: checking shapes and states, and the call to one backend."""

import functools
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import is_any_autocast_enabled
from ..backends import devices, registry
from ..backends.base import RecurrentOperation, StatePart, state_dtype
from ..backends.kernels.observers import unobserved
from ._checks import FLOAT_DTYPES, MAX_LENGTH, autocast_is_on, check_tensor, finite_float, is_transformed
from ._packing import checked_cu_seqlens

Axes = tuple[str, ...]


def checked_values(names: str, *tensors: Tensor) -> Sequence[Tensor]:
    """The tensors that share the output's dtype. Under autocast, where a layer's results differ, the widest."""
    first = tensors[0]
    check_tensor(names[0], first, FLOAT_DTYPES)
    device, mixed = first.device, False
    for name, x in zip(names[1:], tensors[1:], strict=True):
        check_tensor(name, x, FLOAT_DTYPES, device)
        if x.dtype != first.dtype:
            if not autocast_is_on(device.type):
                raise TypeError(f"{name} must have the dtype of {names[0]}, {first.dtype}, got {x.dtype}")
            mixed = True
    if not mixed:
        return tensors
    widest = functools.reduce(torch.promote_types, [x.dtype for x in tensors])
    return [x.to(widest) for x in tensors]


def checked_shape(name: str, x: Tensor, axes: Axes, sizes: tuple[int | None, ...]) -> torch.Size:
    """An axis whose size is None is free, but only B and T may be empty."""
    shape = x.shape
    if len(shape) == len(axes):
        for index, wanted in enumerate(sizes):
            if (axes[index] not in "BT" and shape[index] == 0) if wanted is None else shape[index] != wanted:
                break
        else:
            return shape
    pairs = zip(axes, sizes, strict=True)
    described = ", ".join(axis if wanted is None else f"{axis}={wanted}" for axis, wanted in pairs)
    hint = "; only B and T may be 0" if 0 in shape else ""
    raise ValueError(f"{name} must have shape [{described}], got {list(shape)}{hint}")


def check_floats(name: str, x: Tensor, device: torch.device, axes: Axes, sizes: tuple[int, ...]) -> None:
    """A tensor of any float dtype whose whole shape is known."""
    check_tensor(name, x, FLOAT_DTYPES, device)
    if x.shape != sizes:
        checked_shape(name, x, axes, sizes)


def checked_scale(scale: float | None, key_dim: int) -> float:
    return operator.index(key_dim) ** -0.5 if scale is None else finite_float("scale", scale)


def _checked_state(
    state: Any, parts: Sequence[StatePart], shapes: Sequence[Sequence[int]], sequences: int, device: torch.device,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:  # fmt: skip
    if len(parts) == 1:
        state = (state,)
    elif not isinstance(state, (tuple, list)) or len(state) != len(parts):
        got = f"{len(state)} items" if isinstance(state, (tuple, list)) else type(state).__name__
        names = ", ".join(name.split()[-1] for name, _, _ in parts)
        raise TypeError(f"initial_state must be a tuple of tensors ({names}), got {got}")
    checked = []
    for x, (name, axes, _), sizes in zip(state, parts, shapes, strict=True):
        check_floats(name, x, device, axes, (sequences, *sizes))
        checked.append(x if x.dtype == dtype else x.to(dtype))
    return tuple(checked)


def _warn_of_growth(operation: str, name: str, decay: Tensor) -> None:
    is_free = devices.reads_are_free(decay) and unobserved(decay)
    if is_free and decay.numel() and (top := decay.detach().max().item()) > 0:
        cause = f"{operation}'s `{name}` must be the logarithm of the decay, at most 0, but reaches {top:.4g}"
        warnings.warn(f"{cause}, so the state grows. For a factor such as 0.9, pass its logarithm", stacklevel=4)


def run(
    operation: RecurrentOperation,
    inputs: tuple[Tensor, ...],
    head_sizes: tuple[int, int],
    initial_state: Any,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
    backend: str | None,
    options: dict[str, Any],
) -> Any:
    """Check the rest of a call whose `inputs` are checked, and run it."""
    first = inputs[0]
    device, dtype, shape = first.device, first.dtype, first.shape
    batch, tokens = shape[0], shape[1]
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
        shapes = operation.state_shapes(*inputs)
        state = _checked_state(initial_state, operation.state, shapes, sequences, device, state_dtype(dtype))
        initial_state = state if len(state) > 1 else state[0]

    transformed = is_transformed()
    if operation.decay is not None and not transformed:
        _warn_of_growth(operation.name, operation.decay[1], inputs[operation.decay[0]])
    features = (
        "" if initial_state is None else "initial_state",
        "final_state" if output_final_state else "",
        "" if cu_seqlens is None else "cu_seqlens",
        "" if key_mask is None else "key_mask",
        "grouped_heads" if inputs[1].shape[2] != shape[2] else "",
        "one_token" if tokens == 1 else "",
        "backward" if torch.is_grad_enabled() and any([x.requires_grad for x in inputs + state]) else "",  # noqa: C419
        "transformed" if transformed else "",
    )
    # Head sizes choose the kernel, so torch.compile must not treat them as symbols.
    fields = (operation.name, device, dtype, operator.index(head_sizes[0]), operator.index(head_sizes[1]))
    chosen = registry.select(fields, features, backend)
    if batch == 0 or tokens == 0:
        chosen = registry.REFERENCE  # Nothing to compute, but the results must stay in the autograd graph.
    method = getattr(chosen, operation.name)
    options.update(initial_state=initial_state, output_final_state=output_final_state, cu_seqlens=cu_seqlens)
    if is_any_autocast_enabled() and autocast_is_on(device.type):  # `device.type` builds a string.
        with torch.autocast(device.type, enabled=False):
            return method(*inputs, **options)
    return method(*inputs, **options)
