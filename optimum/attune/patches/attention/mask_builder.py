"""The function registered with `AttentionMaskInterface`. It runs once per model call, not once per layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, eager_mask, prepare_padding_mask, sdpa_mask

from ...backends import devices
from ...families import family_of
from ...runtime.batch import Batch, boundaries_at, can_read
from ...runtime.mask import Mask, additive
from ...runtime.mask_rule import Rule, read_rule
from ...runtime.slots import Offset


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | Mask | Batch | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Mask | Tensor | Batch | None:
    """A `Mask`, or eager attention's tensor for a family that needs one; None where that would be None."""
    if isinstance(attention_mask, Mask):  # generate() built it ahead of the forward pass
        return attention_mask
    shape, device = (batch_size, 1, q_length, kv_length), torch.device(device)
    needs_tensor = _needs_tensor(type(options.get("config")))
    if type(kv_offset) is Offset:
        return _from_ring(
            kv_offset, None if options.get("use_vmap") else read_rule(mask_function), shape, dtype, needs_tensor
        )
    decodes = q_length == 1 and type(q_offset) is int and q_offset + 1 - kv_offset == kv_length
    if decodes and attention_mask is None and mask_function is causal_mask_function and not needs_tensor:
        return Mask(shape, dtype, device, key_count=kv_length, causal=True)
    # A model's own overlays need vmap, and may do anything with their arguments.
    rule = None if needs_tensor or options.get("use_vmap") else read_rule(mask_function)
    if isinstance(attention_mask, Batch):
        # Some models build a mask that none of their layers uses. Attention refuses the batch in its place.
        rule = read_rule(mask_function) if q_length == kv_length else None
        return attention_mask if rule is None else _from_batch(rule, shape, dtype, device, attention_mask)
    if rule is not None and (attention_mask is None or attention_mask.ndim == 2):
        mask = _from_rule(rule, shape, dtype, device, q_offset, kv_offset, attention_mask, options)
        if mask is not None:
            hides = mask.causal or mask.window is not None or mask.key_mask is not None or mask.cu_seqlens is not None
            return mask if hides or not options.get("allow_is_bidirectional_skip") else None

    options.update(q_offset=q_offset, kv_offset=kv_offset, mask_function=mask_function, attention_mask=attention_mask)
    if q_length != 1 or needs_tensor:
        tensor = eager_mask(batch_size, q_length, kv_length, dtype=dtype, device=device, **options)  # type: ignore[arg-type]
        if tensor is None or needs_tensor:
            return tensor
        # Under sdpa a query that sees no key gets zeros, and under eager attention it sees all.
        return Mask(shape, dtype, device, key_count=kv_length, bias=additive(tensor == 0, dtype))
    # For one query, any pattern is a key mask.
    options.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    visible: Any = sdpa_mask(batch_size, q_length, kv_length, device=device, **options)
    return Mask(shape, dtype, device, key_count=kv_length, key_mask=visible[:, 0, 0].contiguous())


@torch.compiler.assume_constant_result
def _needs_tensor(config_class: type) -> bool:
    return config_class is not type(None) and family_of(config_class).tests_mask_type


def _from_ring(
    offset: Offset, rule: Rule | None, shape: tuple[int, int, int, int], dtype: torch.dtype, needs_tensor: bool
) -> Any:
    """Attention refuses the offset in place of a mask that the slots cannot follow. Some models never use theirs."""
    ring = offset.ring
    if rule is None or not rule.causal or rule.documents is not None or (rule.window() or ring.size) < ring.size:
        return offset
    mask = Mask(shape, dtype, ring.visible.device, key_count=ring.size, key_mask=ring.visible)
    mask.ring = ring
    return mask.as_tensor() if needs_tensor else mask


def _from_batch(
    rule: Rule, shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device, batch: Batch
) -> Mask | None:
    window, outer = rule.window(), shape
    if batch.sharing is not None:
        shape = (1, 1, len(batch.sharing.sources), len(batch.sharing.sources))
    if window is not None and not torch.compiler.is_compiling() and window >= batch.longest:
        window = None
    key_mask, cu_seqlens = batch.key_mask, batch.cu_seqlens
    if not rule.causal and window is None and key_mask is None and cu_seqlens is None:
        return None
    mask = Mask(
        shape,
        dtype,
        batch.device,
        key_count=shape[3],
        key_mask=key_mask,
        causal=rule.causal,
        window=window,
        cu_seqlens=cu_seqlens,
        yields_to_layer=rule.causal and window is None and key_mask is None and cu_seqlens is None,
        may_blind=batch.may_blind or window is not None,
    )
    if batch.sharing is not None:
        whole, mask = mask, Mask(outer, dtype, batch.device, key_count=outer[3])
        mask.shared = batch.sharing, whole
    mask.plans = batch.plans
    return mask.on(device)


def _from_rule(
    rule: Rule,
    shape: tuple[int, int, int, int],
    dtype: torch.dtype,
    device: torch.device,
    q_offset: int | Tensor,
    kv_offset: int,
    padding: Tensor | None,
    options: dict[str, Any],
) -> Mask | None:
    """None if the queries do not line up with the keys in a way that `ops.attention` can be told."""
    batch, _, q_len, k_len = shape
    window = rule.window()
    key_count = k_len
    may_read = q_len > 1 and _dropping_padding_pays(rule, q_len, k_len, options.get("config"))
    if rule.causal or window is not None:
        if isinstance(q_offset, Tensor):  # a static cache
            if q_len == 1 or not can_read(q_offset):
                return None
            q_offset, may_read = int(q_offset), False
        key_count = q_offset + q_len - kv_offset
        if not 0 < key_count <= k_len or (key_count != k_len and not rule.causal):
            return None
        if q_len == 1 and key_count != k_len and devices.compiles_each_shape(device):
            return None  # Leaving out a static cache's empty slots would give each token a shape of its own.

    cu_seqlens = None
    if rule.documents is not None:
        if padding is not None or rule.documents.shape != (batch, q_len) or not q_len == k_len == key_count:
            return None
        cu_seqlens = boundaries_at(rule.documents[:, 1:] != rule.documents[:, :-1])

    key_mask = prepare_padding_mask(padding, k_len, kv_offset)
    if key_mask is not None:
        if key_mask.shape[0] < batch:
            return None
        if key_mask.shape != (batch, key_count):
            key_mask = key_mask[:batch, kv_offset : kv_offset + key_count]
        # A copy in training: the caller may fill theirs again before a checkpointed layer recomputes.
        key_mask = key_mask.to(device=device, dtype=torch.bool, copy=torch.is_grad_enabled())
        if may_read and can_read(key_mask) and key_mask.all():
            key_mask = None
    may_skip = not torch.compiler.is_compiling() and rule.causal and options.get("allow_is_causal_skip", True)
    return Mask(
        shape,
        dtype,
        device,
        key_count=key_count,
        key_mask=key_mask,
        causal=rule.causal,
        window=window,
        cu_seqlens=cu_seqlens,
        yields_to_layer=may_skip and q_len == key_count and (window is None or k_len < window),
    )


def _dropping_padding_pays(rule: Rule, q_len: int, k_len: int, config: object) -> bool:
    """Whether this is the mask on which a model call spends its one host read, to let dense batches run unmasked."""
    if rule.window() is not None:
        return "full_attention" not in (getattr(config, "layer_types", None) or ())
    return rule.causal or q_len == k_len
