"""The `forward` of a base model that works token by token: it reads the batch once, and packs it or leaves it padded."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from ... import _compat
from ..._pickles import stored_as
from ...backends import devices
from ...backends.registry import name_if_any, requested_name
from ...families import family_of
from ...families.heads import Reads, is_causal, is_encoder
from ...ops._checks import is_transformed
from ...runtime import batch as batches
from ...runtime.batch import KEYWORD, Batch
from ...runtime.evidence import Evidence, sides_of
from ..attention.forward import STOCK
from ..calls import by_name, is_one_token, is_table, passed_cache, whole_sequences
from ..configs import NAME, implementation
from ..foreign import PASSIVE, has_hooks, is_library_code, is_stock_class, mixing_reason
from ..snapshot import remembered
from ..state import STATE, State, Wrapper
from .packed import makes_cache, run_packed

EVIDENCE = "padding"
_LEAST_SHARE = 1 / 16  # of padding in the batch
_NO_PADDING, _NO_GAIN = "the batch has no padding", "there is too little padding to gain from"


class _Contents(NamedTuple):
    """The arrays `[B, T]` of one call."""

    real: np.ndarray
    positions: np.ndarray | None
    selector: np.ndarray | None  # the head's


@stored_as("base")
def base_forward(forward: Wrapper, base: Any, /, *args: Any, **kwargs: Any) -> Any:
    batch = kwargs.pop(KEYWORD, None)
    if is_one_token(kwargs) or (inputs := by_name(base, args, kwargs)) is None:
        return forward(base, *args, **kwargs)
    state, batch = getattr(base, STATE), batch or Batch()
    tokens, cache = whole_sequences(inputs), passed_cache(inputs)
    if tokens is None or (cache is not None and (type(cache) is not DynamicCache or cache.get_seq_length() > 0)):
        _count(state, "the call continues a cache, or has a mask of another shape", inputs)
        return forward(base, *args, **kwargs)
    if reason := _config_reason(base) or (
        None if _has_stock_forward(type(base)) else "its forward is not transformers' own"
    ):
        _count(state, reason, inputs)
        return forward(base, *args, **kwargs)

    mask, positions, given = inputs.get("attention_mask"), inputs.get("position_ids"), inputs.get("cu_seq_lens_q")
    rows, length = tokens.shape[:2]
    if not _marks_documents(base, state, inputs):
        if mask is not None and positions is None and given is None and (reason := _idle_reason(base, state, mask)):
            _count(state, reason, inputs)
            return forward(base, *args, **kwargs)
    if mask is not None:
        # A copy: the caller may fill theirs again before a checkpointed layer recomputes.
        mask = mask.to(tokens.device, torch.bool, copy=True)
    if positions is not None:
        positions = positions.expand(rows, length)
    if given is not None and (rows == 1 or mask is None):
        inputs["attention_mask"] = batch.laid_out(tokens, mask, given.to(tokens.device))
        return forward(base, **inputs)
    stock_splits = positions is not None and _stock_splits(base, inputs)
    if not batches.can_read(tokens) or is_transformed():
        _count(state, "shapes must stay static", inputs)
        if not _marks_documents(base, state, inputs) or cache is not None or stock_splits or is_transformed():
            return forward(base, *args, **kwargs)
        begins = batches.restarts(mask, positions.to(tokens.device))
        inputs["attention_mask"] = batch.laid_out(tokens, mask, batches.boundaries_at(begins))
        return forward(base, **inputs)

    evidence = state.caches.get(EVIDENCE) or state.caches.setdefault(EVIDENCE, Evidence())
    contents = _read(batch, evidence, mask, positions, (rows, length))
    starts = np.empty(0, np.int64)
    if stock_splits or _marks_documents(base, state, inputs):
        begins = (
            np.diff(contents.positions) != 1 if stock_splits else batches.restarts(contents.real, contents.positions)
        )
        if len(starts := batches.starts_of(begins)):
            state.counters.took("documents")

    sides = None
    if contents.real.all():
        state.counters.skipped("padding", _NO_PADDING)
        mask = None
    else:
        kept = _kept(base, batch, contents)
        reason = _packing_reason(base, state, inputs, tokens, contents.real, kept)
        if reason is None:
            sides = sides_of(~kept, contents.real)
            reason = _reader_reason(base, state, batch, inputs, evidence, sides)
        if reason is None:
            state.counters.took("padding")
            return run_packed(
                forward, base, inputs, batch, contents.real, kept, contents.positions, starts, evidence, sides
            )
        _count(state, reason, inputs)
    cu_seqlens, batch.may_blind = None, not contents.real[:, 0].all()
    if len(starts):
        cu_seqlens = batches.boundaries(np.concatenate([np.arange(rows + 1) * length, starts]), tokens.device)
    inputs["attention_mask"] = batch.laid_out(tokens, mask, cu_seqlens)
    outputs = forward(base, **inputs)
    if sides is not None:
        evidence.watch(outputs[0], sides, was_skipped=False)
    return outputs


def unsupported_reason(base: Any) -> str | None:
    """Why this model can skip no padding, whatever the call."""
    if not family_of(type(base)).token_wise:
        return "not of a family that is verified to skip padding"
    return _config_reason(base) or (None if is_stock_class(type(base)) else "its forward is not transformers' own")


@torch.compiler.assume_constant_result
def _has_stock_forward(kind: Any) -> bool:
    """Other code would be given a `Batch` for its mask."""
    return is_library_code(kind.forward)


def _config_reason(base: Any) -> str | None:
    fields = vars(base.config)  # Looking up a field that a config lacks is slow.
    if implementation(base) != NAME:
        return "its attention is not patched"
    if fields.get("use_bidirectional_attention") or fields.get("is_causal") is False:
        return "a decoder with bidirectional attention is not verified"
    is_odd = fields.get("add_cross_attention") or (fields.get("is_decoder") and is_encoder(base.config))
    return "cross-attention, and an encoder as a decoder, are not verified" if is_odd else None


def _count(state: State, reason: str, inputs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling():
        has_mask = inputs.get("attention_mask") is not None and passed_cache(inputs) is None
        (state.counters.missed if has_mask else state.counters.skipped)("padding", reason)


def _marks_documents(base: Any, state: State, inputs: dict[str, Any]) -> bool:
    """Whether the call's positions may do so. An encoder with a mask has segments, which see each other."""
    if inputs.get("position_ids") is None or state.options.split_documents is False:
        return False
    return inputs.get("attention_mask") is None or is_causal(base.config)


def _stock_splits(base: Any, inputs: dict[str, Any]) -> bool:
    """Whether transformers would begin a document wherever the positions do not count up by one."""
    if inputs.get("attention_mask") is not None or passed_cache(inputs) is not None or makes_cache(base, inputs):
        return False
    return _compat.STOCK_SPLITS_ENCODERS or is_causal(base.config)


def _idle_reason(base: Any, state: State, mask: Tensor) -> str | None:
    """Why the call keeps its padding whatever its mask holds."""
    if state.options.skip_padding is False:
        return "skip_padding is off"
    if torch.compiler.is_compiling():
        return "shapes must stay static"
    return None if state.options.skip_padding or _pays(base.config, mask, mask.numel() - 1) else _NO_GAIN


def _pays(config: Any, tokens: Tensor, skipped: int) -> bool:
    rows, length = tokens.shape[:2]
    return skipped >= rows * length * _LEAST_SHARE and skipped * config.hidden_size**2 >= devices.packing_cost(tokens)


def _read(
    batch: Batch, evidence: Evidence, mask: Tensor | None, positions: Tensor | None, shape: tuple[int, int]
) -> _Contents:
    """The call's one wait for the device, which also fetches the gradients that were watched."""
    selector = batch.head.selector() if batch.head is not None and mask is not None else None
    if selector is not None and not (is_table(selector, *shape) and selector.shape == shape):
        batch.head = batch.head._replace(reads=Reads.EVERYTHING)
        selector = None
    passes = evidence.take_pending()
    real, numbers, selected, *gradients = batches.read_together(
        [mask, positions, selector, *(it.largest for it in passes)]
    )
    evidence.judge(passes, gradients)
    return _Contents(np.ones(shape, bool) if real is None else real.astype(bool), numbers, selected)


def _kept(base: Any, batch: Batch, contents: _Contents) -> np.ndarray:
    """The real tokens, and those padded ones that the result depends on."""
    kept = contents.real.copy()
    if batch.head is not None:
        kept |= batch.head.positions(kept.shape, contents.selector)
    if getattr(base, "pooler", None) is not None:
        kept[:, 0] = True
    return kept


def _packing_reason(
    base: Any, state: State, inputs: dict[str, Any], tokens: Tensor, real: np.ndarray, kept: np.ndarray
) -> str | None:
    """Why the layers need the padded shape, or would gain nothing without it."""
    config, (rows, length), wanted = base.config, real.shape, state.options.skip_padding
    skipped = kept.size - np.count_nonzero(kept)
    if wanted is False:
        return "skip_padding is off"
    if np.count_nonzero(kept & ~real) > rows or not skipped or not real.any():
        return "the head reads the padding" if real.any() else "the batch has no real token"
    if not wanted and not _pays(config, tokens, skipped):
        return _NO_GAIN
    if not devices.skips_padding(tokens.device):
        return "shapes must stay static"
    if passed_cache(inputs) is not None or inputs.get("output_attentions", config.output_attentions):
        return "the call fills a cache that it was given, or returns attention weights"
    if base.training and base.gradient_checkpointing and makes_cache(base, inputs):
        return "a checkpointed model is asked for a cache"  # Whether one comes back depends on transformers' version.
    token_types = inputs.get("token_type_ids")
    if (token_types is not None and not is_table(token_types, rows, length)) or config.chunk_size_feed_forward:
        return "its token types or its feed-forward chunks need the batch's shape"
    if (getattr(config, "sliding_window", None) or length) < length and batches.has_holes(kept):
        return "a sliding window counts the padding inside a row"
    if state.settings.get(STOCK) == "eager" and (kept & ~real).any():
        return "the head reads a padded position, to which eager attention shows all the others"
    if not _takes_packed_rows(base, state, tokens):
        return "the backend that was asked for takes no packed rows"
    return remembered(base, _examine, _inside)


def _reader_reason(
    base: Any, state: State, batch: Batch, inputs: dict[str, Any], evidence: Evidence, sides: dict[str, np.ndarray]
) -> str | None:
    """Why something may read the positions that would be skipped."""
    if evidence.has_failed:
        return evidence.doubt(sides)
    if state.options.skip_padding:
        return None
    if inputs.get("output_hidden_states", base.config.output_hidden_states):
        return "the call returns every layer's output"
    head = batch.head
    is_known = head is not None and not head.doubt and not head.leaves_scoring_to_caller()
    return None if is_known and not has_hooks(base, PASSIVE) else evidence.doubt(sides)


def _inside(base: Any) -> list[nn.Module]:
    """The token embedding is exempt: it runs before packing."""
    exempt = set(base.get_input_embeddings().modules())
    return [module for module in base.modules() if module is not base and module not in exempt]


def _examine(base: Any) -> str | None:
    return unsupported_reason(base) or mixing_reason(_inside(base), family_of(type(base)).package)


def _takes_packed_rows(base: Any, state: State, tokens: Tensor) -> bool:
    """A backend that is asked for by name runs or raises."""
    if (name := requested_name(state.options.backend)) is None:
        return True
    config = base.config
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return name_if_any(("attention", tokens.device, base.dtype, dim, dim), ("cu_seqlens",), name) is not None
