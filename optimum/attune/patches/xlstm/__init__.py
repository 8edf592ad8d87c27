"""Repairs the backward pass of transformers' xLSTM, whose cache overwrites the state that autograd saved."""

import inspect
import sys
from typing import Any

import torch

from ..._pickles import stored_as
from ..foreign import is_library_code
from ..patcher import REPLACED, Patcher
from ..state import Wrapper

_HOME = "transformers.models.xlstm.modeling_xlstm"
_SIGNATURES = [
    ["self", "input_ids", "inputs_embeds", cache, "use_cache", "kwargs"] for cache in ("cache", "cache_params")
]
_DONE = "its cache moves on to new tensors, so backward finds the state that it saved"


def repair_xlstm(patcher: Patcher) -> None:
    for model in patcher.each(sys.modules[_HOME].xLSTMModel) if _HOME in sys.modules else ():
        reason = _unsupported_reason(type(model)) or (None if patcher.can_wrap(model) else REPLACED)
        if reason is None:
            patcher.wrap(model, _forward)
        patcher.report("xlstm", model, reason is None, reason or _DONE)


@torch.compiler.assume_constant_result
def _unsupported_reason(kind: Any) -> str | None:
    if not is_library_code(kind.forward):
        return "its class's forward is not transformers' own"
    if list(inspect.signature(kind.forward).parameters) not in _SIGNATURES:
        return "its forward takes other arguments in this version of transformers"
    return None


@stored_as("xlstm")
def _forward(forward: Wrapper, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    from .forward import xlstm_forward  # transformers' xLSTM file loads the `xlstm` package where that is installed.

    return (forward if _unsupported_reason(type(model)) else xlstm_forward)(model, *args, **kwargs)
