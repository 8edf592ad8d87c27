"""The base model's `forward`: it looks at the batch once, and chooses between the packed and the padded route."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.masking_utils import create_bidirectional_mask

from ...backends.registry import name_if_any, requested_name
from ...ops._checks import is_transformed
from ..attention.layout import Layout
from ..attention.mask_builder import boundaries_at, can_read
from ..attention.setting import SETTING as ATTENTION
from . import survey
from .families import is_encoder, objection
from .heads import Reader, is_one_token, reader_of
from .packing import run_packed
from .setting import SETTING, Setting
from .watchers import is_watched

_INTEGERS = (torch.int64, torch.int32)
_STOCK_SPLITS_ENCODERS = "position_ids" in inspect.signature(create_bidirectional_mask).parameters
# What packing costs a layer, in skipped tokens times the hidden size squared: per row on a CPU, per call on a GPU.
_ROW_COST, _CALL_COST = 2**20, 2**28
_LEAST_SHARE = 1 / 16  # of padding in the batch


def base_forward(base: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_one_token(kwargs):
        return forward(base, *args, **kwargs)
    setting = getattr(base, SETTING, None)
    inputs = None if setting is None else setting.by_name(args, kwargs)
    if setting is None or inputs is None or _has_nothing_to_find(base, setting, inputs):
        return forward(base, *args, **kwargs)
    if (tokens := _plain_batch(base, inputs)) is None:
        return forward(base, *args, **kwargs)

    mask, positions, given = inputs.get("attention_mask"), inputs.get("position_ids"), inputs.get("cu_seq_lens_q")
    batch, length = tokens.shape[:2]
    if mask is not None:
        mask = mask.to(tokens.device, torch.bool)
    if positions is not None:
        positions = positions.expand(batch, length)
    if given is not None and (batch == 1 or mask is None):
        inputs["attention_mask"] = Layout(tokens, mask, given.to(tokens.device))
        return forward(base, **inputs)
    if not can_read(tokens) or is_transformed():
        # Without a cache or a mask, transformers finds the documents itself.
        if positions is None or _passed_cache(inputs) is not None or _stock_splits(base, inputs) or is_transformed():
            return forward(base, *args, **kwargs)
        inputs["attention_mask"] = Layout(
            tokens, mask, boundaries_at(survey.restarts(mask, positions.to(tokens.device)))
        )
        return forward(base, **inputs)

    reader = reader_of(base)
    may_pack = mask is not None and setting.wanted is not False and (setting.alone or reader is not None)
    evidence = reader.evidence() if may_pack and reader is not None else None
    if evidence is not None and not _is_table(evidence, ((batch, length),)):
        may_pack, evidence = False, None
    found = survey.read(mask, positions, evidence)
    starts = survey.document_starts(found, positions is not None and _stock_splits(base, inputs))
    if may_pack and found.real is not None and _packs(base, setting, inputs, tokens, found, reader):
        cache_name = "cache" if "cache" in setting.parameters else "past_key_values"
        return run_packed(base, forward, inputs, found, starts, cache_name if _makes_cache(base, inputs) else None)
    cu_seqlens = None
    if len(starts):
        cu_seqlens = survey.boundaries(np.concatenate([np.arange(batch + 1) * length, starts]), tokens.device)
    inputs["attention_mask"] = Layout(tokens, None if found.real is None else mask, cu_seqlens)
    return forward(base, **inputs)


def _has_nothing_to_find(base: Any, setting: Setting, inputs: dict[str, Any]) -> bool:
    """Whether a call marks no documents, and would keep its padding whatever its mask holds."""
    mask = inputs.get("attention_mask")
    if type(mask) is not Tensor or inputs.get("position_ids") is not None or inputs.get("cu_seq_lens_q") is not None:
        return False
    if setting.wanted is False or torch.compiler.is_compiling():
        return True
    return setting.wanted is None and mask.ndim == 2 and not _pays(base.config, mask, mask.numel() - 1)


def _pays(config: Any, tokens: Tensor, skipped: int) -> bool:
    batch, length = tokens.shape[:2]
    cost = batch * _ROW_COST if tokens.is_cpu else _CALL_COST
    return skipped >= batch * length * _LEAST_SHARE and skipped * config.hidden_size**2 >= cost


def _plain_batch(base: Any, inputs: dict[str, Any]) -> Tensor | None:
    """The ids or embeddings of a call on whole sequences, with a mask and positions that go token by token."""
    ids, embeddings = inputs.get("input_ids"), inputs.get("inputs_embeds")
    tokens, axes = (ids, 2) if embeddings is None else (embeddings, 3)
    if not isinstance(tokens, Tensor) or tokens.ndim != axes or (ids is not None and embeddings is not None):
        return None
    batch, length = tokens.shape[:2]
    if length < 2 or batch == 0:
        return None
    cache = _passed_cache(inputs)
    if cache is not None and (type(cache) is not DynamicCache or cache.get_seq_length() > 0):
        return None
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != (batch, length)):
        return None
    if positions is not None and not _is_table(positions, ((batch, length), (1, length))):
        return None
    if inputs.get("is_causal") is not None or inputs.get("encoder_hidden_states") is not None:
        return None
    return None if objection(base.config) else tokens


def _packs(
    base: Any, setting: Setting, inputs: dict[str, Any], tokens: Tensor, found: survey.Survey, reader: Reader | None
) -> bool:
    """Whether skipping the padding pays, and nothing that the caller gets depends on it."""
    real: Any = found.real
    config, (batch, length) = base.config, real.shape
    skipped = real.size - np.count_nonzero(real)
    if skipped == real.size or not (tokens.is_cpu or tokens.is_cuda):
        return False
    if setting.wanted is None and not _pays(config, tokens, skipped):
        return False
    if _passed_cache(inputs) is not None or inputs.get("output_attentions", config.output_attentions):
        return False
    returns_states = inputs.get("output_hidden_states", config.output_hidden_states)
    if returns_states and torch.is_grad_enabled() and not setting.wanted:
        return False  # Unpacked copies are not on the way to the loss, so they would get no gradient.
    if not _takes_packed_rows(base, tokens):
        return False
    if _checkpoints(base) and _makes_cache(base, inputs):
        return False  # Whether a cache comes back then depends on the version of transformers.
    token_types = inputs.get("token_type_ids")
    if token_types is not None and not _is_table(token_types, ((batch, length), (1, length))):
        return False
    if is_encoder(config) and (config.chunk_size_feed_forward or (base.pooler is not None and not real[:, 0].all())):
        return False
    # A window counts the padding inside a row.
    if (getattr(config, "sliding_window", None) or length) < length and survey.has_holes(real):
        return False
    return not (reader is not None and reader.reads_padding(real, found.evidence)) and not is_watched(base)


def _takes_packed_rows(base: Any, tokens: Tensor) -> bool:
    """A backend that is asked for by name runs or raises."""
    name = requested_name(getattr(getattr(base, ATTENTION, None), "backend", None))
    if name is None:
        return True
    config = base.config
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    call = ("attention", tokens.device, base.dtype, dim, dim)
    return name_if_any(call, ("cu_seqlens",), name) is not None


def _is_table(x: object, shapes: tuple[tuple[int, int], ...]) -> bool:
    return isinstance(x, Tensor) and x.dtype in _INTEGERS and any(x.shape == shape for shape in shapes)


def _passed_cache(inputs: dict[str, Any]) -> Any:
    cache = inputs.get("cache")
    return inputs.get("past_key_values") if cache is None else cache


def _checkpoints(base: Any) -> bool:
    return base.training and base.gradient_checkpointing


def _makes_cache(base: Any, inputs: dict[str, Any]) -> bool:
    if is_encoder(base.config) or (_checkpoints(base) and torch.is_grad_enabled()):
        return False
    wanted = inputs.get("use_cache")
    return bool(base.config.use_cache if wanted is None else wanted)


def _stock_splits(base: Any, inputs: dict[str, Any]) -> bool:
    """Whether transformers would begin a document wherever the positions do not count up by one."""
    if inputs.get("attention_mask") is not None or _passed_cache(inputs) is not None or _makes_cache(base, inputs):
        return False
    return _STOCK_SPLITS_ENCODERS or not is_encoder(base.config)
