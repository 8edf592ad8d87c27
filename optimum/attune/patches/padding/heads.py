"""Tells a base model which positions its head is going to read."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .families import LAST_TOKEN, NEXT_TOKENS, POOLER
from .setting import SETTING


class Reader(NamedTuple):
    """One call of a head."""

    head: Any
    kind: str
    inputs: dict[str, Any]

    def evidence(self) -> Tensor | None:
        """The `[B, T]` tensor whose values decide which positions are read."""
        if self.kind == POOLER:
            return None
        if self.kind == LAST_TOKEN:
            return self.inputs.get("input_ids")
        labels, shifted = self.inputs.get("labels"), self.inputs.get("shift_labels")
        return shifted if self.kind == NEXT_TOKENS and shifted is not None else labels

    def reads_padding(self, real: np.ndarray, evidence: np.ndarray | None) -> bool:
        if self.kind == LAST_TOKEN:
            # The head finds the end by the padding token, not by the mask, and the two may disagree.
            pad = self.head.config.get_text_config().pad_token_id
            if pad is None or evidence is None:
                return not real[:, -1].all()
            last = (np.arange(real.shape[1]) * (evidence != pad)).argmax(1)
            return not real[np.arange(len(real)), last].all()
        kept = self.inputs.get("logits_to_keep")
        if isinstance(kept, int) and kept == 1 and not real[:, -1].all():
            return True  # as `generate` without a cache does
        if evidence is None:
            return False
        if self.kind != NEXT_TOKENS:
            return bool(((evidence != -100) & ~real).any())
        scored = evidence != self.inputs.get("ignore_index", -100)
        if self.inputs.get("shift_labels") is None:
            scored, real = scored[:, 1:], real[:, :-1]
        return bool((scored & ~real).any())


_reader: ContextVar[Reader | None] = ContextVar("attune_reader", default=None)


def head_forward(head: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_one_token(kwargs) or torch.compiler.is_compiling() or (setting := getattr(head, SETTING, None)) is None:
        return forward(head, *args, **kwargs)
    inputs = setting.by_name(args, kwargs) if args else kwargs
    token = _reader.set(None if inputs is None else Reader(head, setting.reading, inputs))
    try:
        return forward(head, *args, **kwargs)
    finally:
        _reader.reset(token)


def is_one_token(kwargs: dict[str, Any]) -> bool:
    """A quick way out for `generate`'s steps."""
    ids = kwargs.get("input_ids")
    return type(ids) is Tensor and ids.ndim == 2 and ids.shape[1] == 1


def reader_of(base: Any) -> Reader | None:
    """The call of this model's head that is under way, if there is one."""
    reader = _reader.get()
    return reader if reader is not None and base in reader.head._modules.values() else None
