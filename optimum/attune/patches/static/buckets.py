"""Pads a batch on the right to one of a few lengths, and gives the results the caller's shape."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache

from ... import _compat
from ..._pickles import stored_as
from ...backends import devices
from ...families import family_of
from ...families.heads import Reads, is_causal
from ...runtime.batch import KEYWORD
from ..calls import by_name, has_axes, is_one_token, whole_sequences
from ..foreign import PASSIVE, has_hooks, is_stock_class
from ..padding import reasons
from ..padding.head import has_stock_loss, what_head_reads
from ..padding.packed import follows_last_position, makes_cache, most_tokens
from ..padding.reading import stock_splits
from ..state import STATE, Wrapper
from .graph_ends import between_graphs
from .steps import is_recurrent

_FIRST = "first length"
_BY_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids")
_LABELS = ("labels", "shift_labels")
_RESULTS = ("last_hidden_state", "hidden_states", "logits")
_HEADS = (Reads.NEXT_TOKENS, Reads.TOKENS, Reads.LAST_TOKEN, Reads.FIRST_TOKEN)


@stored_as("buckets")
def in_buckets(forward: Wrapper, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a base model and for its head. Where the head must keep the caller's length, its base still pads."""
    if is_one_token(kwargs) or torch.compiler.is_compiling() or _compat.is_transformed():
        return forward(model, *args, **kwargs)
    inputs = by_name(model, args, kwargs) if devices.compiles_each_shape(model.device) else None
    if inputs is None or (tokens := whole_sequences(inputs)) is None or _is_prompt(inputs):
        return forward(model, *args, **kwargs)
    base, length = model.base_model, tokens.shape[1]
    state, room = getattr(base, STATE), min(devices.training_length(length, tokens.device), most_tokens(base))
    if room <= length or state.caches.setdefault(_FIRST, length) == length:  # Batches of one length stay as they are.
        return forward(model, *args, **kwargs)
    reason = _base_reason(base, inputs, room)
    if reason or (model is not base and not _head_allows(model, inputs)):
        if model is base:
            state.counters.skipped("shapes", reason)
        return forward(model, *args, **kwargs)

    state.counters.took("shapes")
    padded = _padded(model, inputs, tokens, room - length)
    outputs = forward(model, **padded | {"return_dict": True})
    for name in [it for it in outputs if it in _RESULTS]:
        outputs[name] = _cut(outputs[name], length)
    if (routed := outputs.get("router_logits")) is not None:
        outputs["router_logits"] = tuple(_cut_rows(x, len(tokens), room, length) for x in routed)
    for name in [name for name, it in outputs.items() if isinstance(it, DynamicCache)]:
        outputs[name] = _cut_cache(outputs[name], base.config, length)
    return outputs.to_tuple() if inputs.get("return_dict", model.config.return_dict) is False else outputs


def _is_prompt(inputs: dict[str, Any]) -> bool:
    """`generate` pads its own, on the left."""
    return not torch.is_grad_enabled() and bool(inputs.get("use_cache"))


def _base_reason(base: Any, inputs: dict[str, Any], room: int) -> str | None:
    """Why padding might change the results, or show."""
    config = base.config
    others = (name for name, it in inputs.items() if name not in (*_BY_TOKEN, *_LABELS) and _is_data(name, it))
    if (name := next(others, None)) or has_axes(inputs.get("position_ids")):
        return f"the call has {name or 'positions on several axes'}, which cannot be padded"
    if inputs.get("output_attentions", config.output_attentions):
        return "the call returns attention weights"
    if not family_of(base).token_wise:  # It is recurrent.
        by_default = config.use_cache and config.model_type != "rwkv"
        if by_default if inputs.get("use_cache") is None else inputs["use_cache"]:
            return "the call returns a state; pass use_cache=False"
        is_plain = not any(has_hooks(it, PASSIVE) for it in base.modules() if it is not base)
        return None if is_plain and is_stock_class(type(base)) else "it has a hook or a replaced forward"
    if family_of(base).hybrid and makes_cache(base, inputs):
        return "the call returns a state; pass use_cache=False"
    if makes_cache(base, inputs) and (getattr(config, "sliding_window", None) or room + 1) <= room:
        return "the call returns a cache with a sliding window; pass use_cache=False"
    if follows_last_position(config) or config.chunk_size_feed_forward:
        return "its rotary frequencies or its feed-forward chunks follow the length"
    if not is_causal(config) and inputs.get("attention_mask") is None and inputs.get("position_ids") is not None:
        return "an encoder's positions may mark documents"
    return reasons.examined(base)[0] or (
        "its token embedding has a hook" if reasons.has_embedding_hooks(base) else None
    )


def _is_data(name: str, value: object) -> bool:
    """As a cache is, or a tensor with axes. Neither a switch nor a count is."""
    if isinstance(value, Tensor):
        return value.numel() > 1
    return value is not None and name != KEYWORD and not isinstance(value, (bool, int, float, str))


def _reads(head: Any) -> Reads | None:
    """None unless the head and its loss are known."""
    if is_recurrent(head):
        is_known = is_stock_class(type(head)) and has_stock_loss(head)
        return Reads.NEXT_TOKENS if is_known and not has_hooks(head.get_output_embeddings(), PASSIVE) else None
    reads, doubt = what_head_reads(head) if family_of(head).token_wise else (None, None)
    return None if doubt else reads


def _head_allows(head: Any, inputs: dict[str, Any]) -> bool:
    if (reads := _reads(head)) not in _HEADS or inputs.get("logits_to_keep"):
        return False
    if inputs.get("output_router_logits", getattr(head.config, "output_router_logits", False)):
        return False  # Without a mask, the router's loss would count the padding.
    # A classifier finds a row's end by the padding token.
    return reads is not Reads.LAST_TOKEN or (_pad_token(head) is not None and inputs.get("input_ids") is not None)


def _pad_token(model: Any) -> int | None:
    """None unless it has an embedding. Some configurations say -1, or the first id after the vocabulary."""
    token = getattr(model.config, "pad_token_id", None)
    return token if token is not None and 0 <= token < model.base_model.config.vocab_size else None


def _padded(model: Any, inputs: dict[str, Any], tokens: Tensor, more: int) -> dict[str, Any]:
    base, inputs = model.base_model, dict(inputs)
    if inputs.get("attention_mask") is None and _needs_mask(base, inputs):
        inputs["attention_mask"] = torch.ones(tokens.shape[:2], dtype=torch.long, device=tokens.device)
    fills = dict.fromkeys(_BY_TOKEN, 0) | {"input_ids": _pad_token(model) or 0}
    if model is not base and _reads(model) in (Reads.NEXT_TOKENS, Reads.TOKENS):
        fills |= dict.fromkeys(_LABELS, inputs.get("ignore_index", -100))
    for name, fill in fills.items():
        if (x := inputs.get(name)) is not None:
            inputs[name] = pad(x, (0, 0) * (x.ndim - 2) + (0, more), value=fill)
    return inputs


def _needs_mask(base: Any, inputs: dict[str, Any]) -> bool:
    """Later tokens change nothing in a causal model, unless their positions change where documents are found."""
    if not family_of(base).token_wise:
        return False
    return not is_causal(base.config) or (inputs.get("position_ids") is not None and not stock_splits(base, inputs))


def _cut(x: Any, length: int) -> Any:
    if isinstance(x, tuple):
        return tuple(_cut(it, length) for it in x)
    if x is None or x.ndim < 3:
        return x
    return between_graphs(x).narrow(-2, 0, length).contiguous()


def _cut_rows(x: Tensor, rows: int, room: int, length: int) -> Tensor:
    cut = _cut(x.reshape(rows, room, -1), length)
    return cut.flatten(0, 1) if x.ndim == 2 else cut


def _cut_cache(cache: Any, config: Any, length: int) -> DynamicCache:
    cut = DynamicCache(config=config)
    for index, layer in enumerate(cache.layers):
        if layer.is_initialized:
            cut.update(layer.keys[..., :length, :], layer.values[..., :length, :], index)
    return cut
