"""Keeps documents apart in a causal model of any make, by giving each a row of its own."""

import warnings
from typing import Any

import numpy as np
from torch import Tensor

from ..._pickles import stored_as
from ...families.heads import is_causal
from ...ops._checks import is_transformed
from ...runtime.batch import KEYWORD, can_read, on_device, read_together, restarts, starts_of
from ..calls import by_name, has_axes, is_one_token, parameters_of, passed_cache, whole_sequences
from ..configs import implementation
from ..state import STATE, Wrapper
from .reasons import call_reason

_FOR_THE_LOSS = ("num_items_in_batch", "shift_labels", "labels")


@stored_as("documents in rows")
def documents_in_rows(forward: Wrapper, base: Any, /, *args: Any, **kwargs: Any) -> Any:
    state = getattr(base, STATE)
    inputs = None if is_one_token(kwargs) or state.options.split_documents is False else by_name(base, args, kwargs)
    if (
        inputs is None
        or (positions := inputs.get("position_ids")) is None
        or (tokens := whole_sequences(inputs)) is None
    ):
        return forward(base, *args, **kwargs)
    mask, shape = inputs.get("attention_mask"), tokens.shape[:2]
    is_flash = mask is None and "flash" in (implementation(base) or "")  # It finds them itself.
    if (
        not can_read(tokens)
        or is_transformed()
        or is_flash
        or has_axes(positions)
        or not is_causal(base.config)
        or call_reason(inputs, tokens)
    ):
        return forward(base, *args, **kwargs)
    real, numbers = read_together([None if mask is None else mask != 0, positions.expand(shape)])
    starts = starts_of(restarts(None if real is None else real.astype(bool), numbers))
    if not len(starts):
        return forward(base, *args, **kwargs)

    inputs["position_ids"] = positions.expand(shape)
    inputs.pop("cu_seq_lens_q", None), inputs.pop("cu_seq_lens_k", None)  # The positions say the same.
    tensors = {name: it for name, it in inputs.items() if isinstance(it, Tensor) and name not in _FOR_THE_LOSS}
    odd = [name for name, it in tensors.items() if it.shape[:2] != shape]
    odd += ["a cache"] * (passed_cache(inputs) is not None)
    odd += ["output_attentions"] * bool(inputs.get("output_attentions", base.config.output_attentions))
    if odd:
        reason = f"{type(base).__name__} cannot keep them apart in a call with {odd[0]}"
        state.counters.missed("documents", reason)
        warnings.warn(f"position_ids mark documents, but {reason}; split_documents=False accepts that", stacklevel=2)
        return forward(base, *args, **kwargs)
    state.counters.took("documents")
    inputs.pop(KEYWORD, None)  # What the head reads lies elsewhere now.
    return _run_in_rows(forward, base, inputs, tensors, starts, shape)


def _run_in_rows(
    forward: Wrapper, base: Any, inputs: dict[str, Any], tensors: dict[str, Tensor], starts: np.ndarray, shape: Any
) -> Any:
    """A short document repeats its last token, which no earlier one sees. No cache comes back."""
    bounds = np.union1d(np.arange(shape[0] + 1) * shape[1], starts)
    places = bounds[:-1, None] + np.arange(np.diff(bounds).max())
    device = tensors["position_ids"].device
    index = on_device(np.minimum(places, bounds[1:, None] - 1), device)
    back = on_device(np.flatnonzero(places < bounds[1:, None]), device)
    inputs |= {name: x.flatten(0, 1)[index.to(x.device)] for name, x in tensors.items()}
    if "use_cache" in parameters_of(base):
        inputs["use_cache"] = False
    as_tuple = inputs.get("return_dict", base.config.return_dict) is False
    outputs = forward(base, **{**inputs, "return_dict": True})
    for name in list(outputs):
        outputs[name] = _restored(outputs[name], index, back, shape)
    return outputs.to_tuple() if as_tuple else outputs


def _restored(x: Any, index: Tensor, back: Tensor, shape: Any) -> Any:
    if isinstance(x, tuple):
        return tuple(_restored(it, index, back, shape) for it in x)
    if isinstance(x, Tensor) and x.shape[:2] == index.shape:
        return x.flatten(0, 1)[back.to(x.device)].unflatten(0, shape)
    return x[back.to(x.device)] if isinstance(x, Tensor) and x.shape[:1] == (index.numel(),) else x
