"""Why a model, or one call of it, keeps its padding."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from ... import _compat
from ...backends import devices
from ...backends.registry import name_if_any, requested_name
from ...families import family_of, feed_forward_blocks
from ...families.heads import is_causal, is_encoder
from ...runtime import graphs
from ...runtime.batch import Batch, has_holes
from ...runtime.evidence import Evidence
from ..attention.forward import STOCK
from ..calls import has_axes, is_table, passed_cache
from ..configs import NAME, implementation
from ..delta_rule import hybrids
from ..foreign import PASSIVE, has_hooks, is_library_code, is_stock_class, mixing_reason
from ..snapshot import remembered
from ..state import State
from .packed import follows_last_position, is_checkpointed, makes_cache

STATIC = "shapes must stay static"
ANY_SIZE = "any size"  # the setting of a model that skips padding in tiny batches too
NO_PADDING = "the batch has no padding"
OFF = "skip_padding is off"
_FOREIGN, _NO_GAIN = "its forward is not transformers' own", "there is too little padding to gain from"
_FOR_CHECKPOINTS = ("transformers.modeling_utils", "peft.")  # Their hooks only make the embeddings require a gradient.
_HEAD_DIMS = ("head_dim", "attention_head_size", "qk_head_dim")
_LEAST_SHARE = 1 / 16  # of padding in the batch


def model_reason(base: Any) -> str | None:
    """Why this model can skip no padding, whatever the call."""
    family = family_of(base)
    if family.skips is None:
        return "not of a family that is verified to skip padding"
    if not family.token_wise and not feed_forward_blocks(base):
        return "its layers have no feed-forward block"
    if family.hybrid and (reason := hybrids.unpatched_reason(base) or hybrids.bias_reason(base)):
        return reason
    return (mask_reason(base) if family.token_wise else None) or (None if is_stock_class(type(base)) else _FOREIGN)


def call_reason(inputs: dict[str, Any], tokens: Tensor | None) -> str | None:
    cache = passed_cache(inputs)
    if tokens is None or (cache is not None and (type(cache) is not DynamicCache or cache.get_seq_length() > 0)):
        return "the call continues a cache, or has a mask of another shape"
    return None


def mask_reason(base: Any) -> str | None:
    """Why it cannot be given a `Batch` for its mask."""
    fields = vars(base.config)  # Looking up a field that a config lacks is slow.
    if implementation(base) != NAME:
        return "its attention is not patched"
    if fields.get("use_bidirectional_attention") in (True, "all") or fields.get("is_causal") is False:
        return "a decoder with bidirectional attention is not verified"
    if fields.get("add_cross_attention") or (fields.get("is_decoder") and is_encoder(base.config)):
        return "cross-attention, and an encoder as a decoder, are not verified"
    return None if _has_stock_forward(type(base)) else _FOREIGN


@torch.compiler.assume_constant_result
def _has_stock_forward(kind: Any) -> bool:
    return is_library_code(kind.forward)


def idle_reason(base: Any, state: State, mask: Tensor) -> str | None:
    """Why the call keeps its padding whatever its mask holds."""
    if state.options.skip_padding is False:
        return OFF
    if torch.compiler.is_compiling():
        return STATIC
    return (
        None
        if state.options.skip_padding or may_record(base, state, mask) or _pays(base, state, mask, mask.numel() - 1)
        else _NO_GAIN
    )


def may_record(base: Any, state: State, tokens: Tensor) -> bool:
    is_able = graphs.records_training(tokens.device) and not getattr(base, _compat.IS_REPLICA, False)
    return is_able and state.options.graph_layers is not False and family_of(base).token_wise


def may_keep_padding(base: Any, state: State) -> bool:
    """Whether a padded position's values are the same however much more padding there is, or wherever it lies."""
    return state.settings.get(STOCK, "eager") != "eager" and not family_of(base).mixes_padding


def _pays(base: Any, state: State, tokens: Tensor, skipped: int) -> bool:
    rows, length = tokens.shape[:2]
    cost = 0 if ANY_SIZE in state.settings else devices.packing_cost(tokens)
    return skipped >= rows * length * _LEAST_SHARE and skipped * base.config.hidden_size**2 >= cost


def skipping_reason(base: Any, state: State, inputs: dict[str, Any], tokens: Tensor, batch: Batch) -> str | None:
    """Why the call needs its padding, or would gain nothing without it."""
    real, kept, wanted = batch.real, batch.kept, state.options.skip_padding
    skipped = kept.size - int(np.count_nonzero(kept)) + batch.repeats
    if wanted is False:
        return OFF
    if np.count_nonzero(kept & ~real) > len(real) or not (skipped or batch.packs_anyway) or not real.any():
        return "the head reads the padding" if real.any() else "the batch has no real token"
    if (family_of(base).hybrid or not family_of(base).token_wise) and (has_holes(real) or not real.any(1).all()):
        return "a row has padding between its tokens, or nothing else"
    if not wanted and not batch.packs_anyway and not _pays(base, state, tokens, skipped):
        return _NO_GAIN
    if not devices.skips_padding(tokens.device):
        return STATIC
    if passed_cache(inputs) is not None or inputs.get("output_attentions", base.config.output_attentions):
        return "the call fills a cache that it was given, or returns attention weights"
    if not may_keep_padding(base, state) and (kept & ~real).any():
        return "the head reads a padded position, which sees all the others, as it does under eager attention"
    return None


def packing_reason(base: Any, state: State, inputs: dict[str, Any], tokens: Tensor, batch: Batch) -> str | None:
    """Why the layers cannot run on one row."""
    config, (rows, length) = base.config, batch.real.shape
    if reason := skipping_reason(base, state, inputs, tokens, batch):
        return reason
    if is_checkpointed(base) and makes_cache(base, inputs):
        return "a checkpointed model is asked for a cache"  # Whether one comes back depends on transformers' version.
    tensors = (it for name, it in inputs.items() if isinstance(it, Tensor) and name != "position_ids")
    if any(it.ndim > 1 and it.shape[:2] not in ((rows, length), (1, length)) for it in tensors):
        return "one of its inputs does not go token by token"
    if (types := inputs.get("token_type_ids")) is not None and not is_table(types, rows, length):
        return "its token types need the batch's shape"
    if config.chunk_size_feed_forward:
        return "its feed-forward chunks need the batch's shape"
    if _window(config, length) < length and has_holes(batch.kept):
        return "a sliding window counts the padding inside a row"
    if has_axes(inputs.get("position_ids")) and follows_last_position(config):
        return "its rotary frequencies follow the padded length"
    if family_of(base).needs_ids and has_embedding_hooks(base):
        return "its token embedding has a hook"
    if not _takes_packed_rows(base, state, tokens):
        return "the backend that was asked for takes no packed rows"
    return None


def has_embedding_hooks(base: Any) -> bool:
    return any(has_hooks(it, (*PASSIVE, *_FOR_CHECKPOINTS)) for it in base.get_input_embeddings().modules())


def _window(config: Any, length: int) -> int:
    return getattr(config, "sliding_window", None) or length


def examined(base: Any) -> tuple[str | None, dict[nn.Module, Any]]:
    """Why its modules may need the batch's shape, and a table for its layers' plans that any edit of them replaces."""
    return remembered(base, _examine, _inside)


def reader_reason(base: Any, state: State, inputs: dict[str, Any], batch: Batch, evidence: Evidence) -> str | None:
    """Why something may read the positions that would be skipped."""
    if evidence.has_failed:
        return evidence.doubt(batch.sides)
    if state.options.skip_padding:
        return None
    if inputs.get("output_hidden_states", base.config.output_hidden_states):
        return "the call returns every layer's output"
    head = batch.head
    is_known = head is not None and not head.doubt and not head.leaves_scoring_to_caller()
    if not is_known or not evidence.trusts_head or has_hooks(base, PASSIVE):
        return evidence.doubt(batch.sides)
    batch.vouched_to.append(evidence)
    return None


def _inside(base: Any) -> list[nn.Module]:
    """The token embedding is exempt: it runs before packing."""
    exempt = set(base.get_input_embeddings().modules())
    return [module for module in base.modules() if module is not base and module not in exempt]


def _examine(base: Any) -> tuple[str | None, dict[nn.Module, Any]]:
    family, inside = family_of(base), _inside(base)
    if family.hybrid:
        convolutions = {layer.conv1d for layer in hybrids.delta_layers(base)}  # Only their weights are read.
        inside = [it for it in inside if it not in convolutions]
    if family.token_wise:
        return model_reason(base) or _direction_reason(base, inside) or mixing_reason(inside, family.package), {}
    # A recomputation that transformers does not start would not know which tokens were skipped.
    if any(type(it).__module__.startswith(_compat.CHECKPOINT_WRAPPERS) for it in inside):
        return "its layers are checkpointed by torch's own wrapper", {}
    blocks = {part for block in feed_forward_blocks(base) for part in block.modules()}
    return model_reason(base) or mixing_reason(inside, family.package, among=blocks), {}


def _direction_reason(base: Any, inside: list[nn.Module]) -> str | None:
    """sdpa believes a layer's `is_causal` when a batch needs no mask, and a packed or lengthened one always does."""
    is_told = is_causal(base.config) and any(vars(it).get("is_causal") is False for it in inside)
    return "a layer of this decoder is told to look both ways" if is_told else None


def _takes_packed_rows(base: Any, state: State, tokens: Tensor) -> bool:
    """A backend that is asked for by name runs or raises."""
    if (name := requested_name(state.options.backend)) is None:
        return True
    found: dict[Any, Any] = examined(base)[1]
    if _HEAD_DIMS not in found:
        found[_HEAD_DIMS] = {
            it for module in base.modules() for field in _HEAD_DIMS if type(it := vars(module).get(field)) is int
        }
    calls = (("attention", tokens.device, base.dtype, dim, dim) for dim in found[_HEAD_DIMS] or (64,))
    return all(name_if_any(call, ("cu_seqlens",), name) is not None for call in calls)
