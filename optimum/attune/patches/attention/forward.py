"""The function registered with `AttentionInterface`. It runs in every layer of every decode step: keep it light."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ... import _compat
from ...backends.registry import use_backend
from ...families import family_of
from ...ops import attention
from ...ops._attention_step import Step, attention_step
from ...ops._checks import autocast_is_on
from ...runtime.mask import Mask, additive
from ...runtime.packing import PaddedMask
from ..state import STATE
from .eager import as_eager_fills, default_implementation, eager_difference, eager_functions, eager_of
from .recompute import request_for, weights_are_collected

STOCK = "attention"  # the setting that names the implementation that was replaced
OLD_SETTING = "_attune_attention"  # where pickles of the first format hold the backend and that name
OWN = "own"
TRIAL = "attune_trial"  # on a stand-in for a layer: the function that takes the place of attention
EXTRAS = frozenset({"position_bias", "s_aux", "sinks", "indices", "softcap", "cu_seq_lens_q"})
_differences: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Take `[B, H, T, D]` inputs; return `[B, T, H, Dv]`, and the weights if they were asked for."""
    if type(attention_mask) is PaddedMask:
        mask, packing = attention_mask
        query, key, value = (packing.unpack(x.transpose(1, 2)).transpose(1, 2) for x in (query, key, value))
        return packing.pack(attention_forward(module, query, key, value, mask, **options)[0]), None
    if type(attention_mask) is Mask and attention_mask.shared is not None:
        return _attend_whole_sequences(module, query, key, value, attention_mask, options)
    state: Any = getattr(module, STATE, None)
    stock = None if state is None else state.settings.get(STOCK)
    is_patched = stock is not None
    backend, stock = (state.options.backend, stock) if is_patched else _without_state(module)
    mask = attention_mask
    if stock == "sdpa" and query.shape[-2] > 1:
        is_causal = options.get("is_causal")
        if is_causal is None:
            # Loaded by name alone, a module without the attribute may belong to a model that never runs on sdpa.
            is_causal = getattr(module, "is_causal", is_patched)
        mask = _as_sdpa_reads_it(mask, bool(is_causal), query, key)

    request = None
    if module.training and not torch.compiler.is_compiling():
        request = request_for(module, attention_mask)
    wants_weights = options.get("output_attentions") or (
        weights_are_collected() if request is None else request.weights
    )
    is_counted = is_patched and not torch.compiler.is_compiling()
    is_ours = not (wants_weights or stock == OWN or query.ndim != 4 or isinstance(options.get("scaling"), Tensor))
    has_bias = options.get("position_bias") is not None
    # Keys are hidden from sdpa with a finite number too, by a mask that a model makes and wherever there is a bias.
    is_finite = stock == "eager" or has_bias or (isinstance(mask, Tensor) and not _is_sparse(type(module)))
    blind = _blind_queries(mask, query, options) if is_ours and is_finite else None
    if blind is not None and torch.is_grad_enabled() and has_bias and stock == "eager":
        is_ours = False
    if not is_ours:
        if is_counted:
            state.counters.missed("attention", "the call needs the model's eager attention, as for its weights")
        return _own_attention(module, query, key, value, mask, options)
    if is_counted:
        state.counters.took("attention")
    if request is not None and request.is_replay:
        with use_backend(request.backend):
            out = _attend(module, query, key, value, mask, backend, options)
    else:
        out = _attend(module, query, key, value, mask, backend, options)
    if blind is not None:
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        out = as_eager_fills(out, q, k, v, blind, options.get("scaling") or query.shape[-1] ** -0.5)
    return out, None


def _attend_whole_sequences(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Mask, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """The inputs hold a shared prefix once. Each sequence gets a copy of it, and the first one's result counts."""
    if mask.may_be_edited() or options.get("position_bias") is not None or options.get("indices") is not None:
        return attention_forward(module, query, key, value, mask.as_tensor(), **options)
    sharing, whole = mask.on(query.device).shared  # type: ignore[misc]
    q, k, v = sharing.spread_heads(query, key, value)
    out = attention_forward(module, q, k, v, whole, **options)[0]
    return sharing.distinct(out), None


def _blind_queries(mask: Tensor | Mask | None, query: Tensor, options: dict[str, Any]) -> Tensor | None:
    """Those that may see no key, where that makes a difference. A sink takes all their weight in any case."""
    if mask is None or query.shape[2] == 1 or options.get("s_aux", options.get("sinks")) is not None:
        return None
    if isinstance(mask, Mask):
        if not mask.may_be_edited():
            is_short = mask.causal or mask.window is not None or options.get("position_bias") is None
            return mask.on(query.device).blind_queries() if mask.may_blind and is_short else None
        mask = mask.as_tensor()
    if mask.ndim != 4 or not mask.is_floating_point() or mask.shape[2] == 1:
        return None
    return (mask.amax(-1, keepdim=True) == torch.finfo(mask.dtype).min).transpose(1, 2)


def _step(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, backend: str | None, options: dict[str, Any]
) -> Step | None:
    """The short way through a plain call, which the layers that share a mask work out once. None for any other."""
    if torch.compiler.is_compiling() or _compat.get_tracing_state() or type(query) is not Tensor:
        return None
    if exceeds_a_step(mask, options):
        return None
    scale, dropout = options.get("scaling"), options.get("dropout") or 0.0
    trains = torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad)
    call = query.shape, key.shape, value.shape, query.dtype, key.dtype, value.dtype, query.device
    autocast = _compat.is_any_autocast_enabled() and (
        not autocast_is_on(query.device.type) or torch.get_autocast_dtype(query.device.type)
    )
    call += scale, dropout, backend, trains, autocast  # type: ignore[assignment]
    if mask.step is not None and mask.step[0] == call:
        return mask.step[1]
    step = None
    if (arguments := step_arguments(query, key, mask)) is not None:
        step = attention_step(query, key, value, scale=scale, backend=backend, dropout=dropout, **arguments)
    mask.step = call, step
    return step


def exceeds_a_step(mask: Mask, options: dict[str, Any]) -> bool:
    """Whether the mask has a tensor form or a bias, or an option asks for more than plain attention."""
    if mask.built is not None or mask.bias is not None:
        return True
    return not EXTRAS.isdisjoint(options) and any(options.get(name) is not None for name in EXTRAS)


def step_arguments(query: Tensor, key: Tensor, mask: Mask) -> dict[str, Any] | None:
    """The mask as a step takes it, if it fits these tensors as it is."""
    key_mask, cu_seqlens, k_len = mask.key_mask, mask.cu_seqlens, mask.key_count
    fits = key.ndim == 4 and mask.shape == (key.shape[0], 1, query.shape[2], k_len) and key.shape[2] == k_len
    is_here = all(it is None or it.device == query.device for it in (key_mask, cu_seqlens))
    if not fits or not is_here or (cu_seqlens is not None and key.shape[0] != 1):
        return None
    window = mask.window if (mask.window or k_len) < k_len else None
    return {"causal": mask.causal, "key_mask": key_mask, "cu_seqlens": cu_seqlens, "window": window}


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | Mask | None,
    backend: str | None,
    options: dict[str, Any],
) -> Tensor:
    if not module.training and options.get("dropout"):
        options = options | {"dropout": 0.0}
    if type(mask) is Mask and (step := _step(query, key, value, mask, backend, options)) is not None:
        return step(query, key, value)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    batch, q_len, _, _ = q.shape
    k_batch, k_len, _, _ = k.shape
    if batch != k_batch:  # Learned queries, or keys, that a whole batch shares.
        batch = max(batch, k_batch)
        q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))

    bias = options.get("position_bias")
    sinks = options.get("s_aux", options.get("sinks"))
    if sinks is not None and sinks.ndim == 4:
        # One sink per query. Softmax ignores a shift of the whole row, so shift the sink to zero.
        bias, sinks = -sinks.float() if bias is None else bias - sinks.float(), sinks.new_zeros(q.shape[2])
    if (indices := options.get("indices")) is not None:
        bias = _add(bias, _selected(indices, k_len), q.dtype)

    causal, window, key_mask, cu_seqlens, shared = False, None, None, None, None
    # transformers drops a mask that hides nothing, so its length need not fit the keys. Guidance relies on that.
    if isinstance(mask, Mask) and mask.shape[3] not in (1, k_len) and not mask.as_tensor().any():
        mask = None
    if isinstance(mask, Mask):
        if bias is not None and mask.ring is not None and not mask.ring.keeps_columns:
            raise ValueError("a bias goes by the keys' columns, and these keys lie in other slots")
        if mask.shape != (batch, 1, q_len, k_len) or mask.may_be_edited():
            mask = mask.as_tensor()
        elif mask.bias is not None:
            shared = mask.for_backend()
            mask = mask.bias.to(q.device)
        elif mask.cu_seqlens is not None and batch > 1 and bias is not None:
            mask = mask.as_tensor()  # A bias cannot follow the rows when they are laid end to end.
        else:
            if mask.device != q.device:
                mask = mask.on(q.device)
            causal, window, key_mask, cu_seqlens = mask.causal, mask.window, mask.key_mask, mask.cu_seqlens
            if mask.key_count != k_len:
                k, v = k[:, : mask.key_count], v[:, : mask.key_count]
                bias = None if bias is None else bias[..., : mask.key_count]
            elif causal and cu_seqlens is None and batch == 1 and q_len == k_len:
                cu_seqlens = options.get("cu_seq_lens_q")  # from a collator that flattens its batch
            shared = mask.for_backend()
            mask = None
    if mask is not None:
        if not isinstance(mask, Tensor):
            raise TypeError(f"attention_mask must be a tensor under attune attention, got {type(mask).__name__}")
        if mask.dtype == torch.bool and mask.shape == (batch, 1, 1, k_len):
            key_mask = mask[:, 0, 0]
        else:
            bias = _add(bias, mask, q.dtype)

    joins_rows = cu_seqlens is not None and batch > 1
    if joins_rows:
        q, k, v = (x.flatten(0, 1)[None] for x in (q, k, v))
        key_mask = None if key_mask is None else key_mask.reshape(1, -1)
    out = attention(
        q,
        k,
        v,
        causal=causal,
        scale=options.get("scaling"),
        key_mask=key_mask,
        cu_seqlens=cu_seqlens,
        window=window,
        softcap=options.get("softcap"),
        sinks=sinks,
        bias=bias,
        dropout=options.get("dropout") or 0.0,
        backend=backend,
        shared=shared,
    ).contiguous()
    return out.view(batch, q_len, *out.shape[2:]) if joins_rows else out


def _add(bias: Tensor | None, mask: Tensor, dtype: torch.dtype) -> Tensor:
    if bias is None:
        return additive(mask, dtype) if mask.dtype == torch.bool or mask.is_floating_point() else mask.to(dtype)
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask


def _selected(indices: Tensor, k_len: int) -> Tensor:
    """Bool `[B, 1 or H, Tq, Tk]` from the keys that sparse attention chose for each query; -1 chooses none."""
    slots = torch.where((indices >= 0) & (indices < k_len), indices, k_len).long()
    chosen = indices.new_zeros(*indices.shape[:-1], k_len + 1, dtype=torch.bool).scatter(-1, slots, True)[..., :-1]
    return chosen[:, None] if chosen.ndim == 3 else chosen


def _as_sdpa_reads_it(mask: Tensor | Mask | None, is_causal: bool, query: Tensor, key: Tensor) -> Tensor | Mask | None:
    """sdpa is given no mask where it would be plainly causal, and then believes the layer's `is_causal` instead."""
    if mask is None and is_causal:
        q_len, k_len = query.shape[-2], key.shape[-2]
        if q_len > k_len:
            return torch.ones(q_len, k_len, dtype=torch.bool, device=query.device).tril()
        return Mask((query.shape[0], 1, q_len, k_len), query.dtype, query.device, key_count=q_len, causal=True)
    disagrees = not is_causal and isinstance(mask, Mask) and mask.yields_to_layer
    if disagrees and (mask.key_mask is None or mask.key_mask.all()):  # type: ignore[union-attr]
        return None
    return mask


def _without_state(module: nn.Module) -> tuple[str | None, str]:
    """The backend and the stock implementation of a model that was loaded by our name and not patched."""
    if hasattr(module, TRIAL):
        return None, OWN
    if (old := getattr(module, OLD_SETTING, None)) is not None:
        return old[0], old[1]
    stock = _default_of(type(module))
    return None, OWN if stock == "eager" and not torch.compiler.is_compiling() and _differs(module) else stock


@torch.compiler.assume_constant_result
def _is_sparse(kind: type) -> bool:
    return family_of(kind).sparse


def _differs(module: nn.Module) -> bool:
    if module not in _differences:
        _differences[module] = eager_difference(module) is not None
    return _differences[module]


@torch.compiler.assume_constant_result
def _default_of(kind: type) -> str:
    if kind.__name__ in family_of(kind).block_sparse:
        raise NotImplementedError(
            f"{kind.__name__} builds its block-sparse mask only for eager and sdpa attention: load the model "
            'without attn_implementation="attune"; attune.patch leaves these layers on stock attention'
        )
    return default_implementation(kind)


@torch.compiler.assume_constant_result
def _own_function(kind: type) -> Any:
    if not (functions := eager_functions(kind)):
        raise NotImplementedError(
            f"{kind.__name__} has no eager attention function, which output_attentions, a tensor as scaling "
            "and inputs without four axes need"
        )
    return functions[0]


def _own_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | Mask | None, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """The model's own eager function, for what `ops.attention` does not do."""
    if hasattr(module, TRIAL):
        return getattr(module, TRIAL)(query, key, value, mask, options), None
    if isinstance(mask, Mask):
        mask = mask.as_tensor()
    lowest = torch.finfo(query.dtype).min
    if mask is not None:
        mask = additive(mask, query.dtype, lowest)
    if (indices := options.get("indices")) is not None:
        chosen = _selected(indices, key.shape[-2])
        mask = additive(chosen, query.dtype, lowest) if mask is None else torch.where(chosen, mask, lowest)
    function = _own_function(type(module))
    if not torch.compiler.is_compiling() and len(eager_functions(type(module))) > 1 and (tried := eager_of(module)):
        function = tried.function
    return function(module, query, key, value, mask, **options)
