"""The inputs of each step of generation, in shapes that repeat."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, EncoderDecoderCache, RwkvForCausalLM, StaticCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from ...families import family_of
from ...models.recurrent.backbone import Backbone
from ...models.recurrent.causal_lm import CausalLM
from ...runtime.graphs import bucket
from ..configs import NAME, implementation
from ..methods import is_replaced
from ..rwkv4.layers import RWKV4
from ..state import state_of

_WHISPER = "WhisperForConditionalGeneration"


def is_recurrent(model: Any) -> bool:
    """Whether its state has one size, and padding leaves that untouched."""
    if isinstance(model, CausalLM):
        return True
    # A subclass of RWKV-4 with a forward of its own may drop the mask.
    return (
        (state := state_of(model)) is not None
        and RWKV4 in state.settings
        and type(model).forward is RwkvForCausalLM.forward
    )


def is_recurrent_base(base: Any) -> bool:
    return isinstance(base, Backbone) or ((state := state_of(base)) is not None and RWKV4 in state.settings)


def _preparer(model: Any) -> str:
    return next(base.__name__ for base in type(model).__mro__ if "prepare_inputs_for_generation" in vars(base))


def unsupported_reason(model: Any) -> str | None:
    """Why padding the prompt, or a static cache, might change this model's results."""
    if is_replaced(model, "prepare_inputs_for_generation"):
        return "a wrapper prepares its inputs for each token"  # As PEFT's prompt tuning does.
    if is_recurrent(model):
        return None
    config = model.config.get_text_config(decoder=True)
    if implementation(model) != NAME:
        return "its attention is not patched"
    if not model._can_compile_fullgraph:
        return "transformers does not declare it fit for a static cache"
    if _preparer(model) not in ("GenerationMixin", _WHISPER):
        return "it prepares its own inputs for each token"
    # Padding on the left leaves the state of a gated delta layer at zero.
    known = (DynamicLayer, DynamicSlidingWindowLayer, *[LinearAttentionLayer] * family_of(model).hybrid)
    if any(type(layer) not in known for layer in DynamicCache(config=config).layers):
        return "its cache holds more than keys and values"
    if not model.config.is_encoder_decoder and "position_ids" not in inspect.signature(model.forward).parameters:
        return "it takes no position_ids, so padding could move its positions"
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4
        return "it scales its queries by their place in the cache, which padding would move"
    return None


class Steps:
    """Stands for `prepare_inputs_for_generation` during one call. It is given the growing tensors on the host."""

    def __init__(self, model: Any, prompt_length: int, max_length: int) -> None:
        self.model = model
        self.device = model.device
        self.prefix = "decoder_" if model.config.is_encoder_decoder else ""
        # A decoder's prompt after an encoder is a few fixed tokens, and it counts positions by its cache.
        self.padding = 0 if self.prefix else bucket(prompt_length) - prompt_length
        self.longest, self.capacity = self.padding + max_length, 0
        self.has_started = False

    def new_cache(self, cache: Any, is_static: bool) -> Any:
        """What replaces the empty one that `generate` made. A recorded step brings fixed slots of its own."""
        config = self.model.config.get_text_config(decoder=True)
        self.capacity = bucket(self.longest) if is_static else 0
        own = StaticCache(config=config, max_cache_len=self.capacity) if is_static else DynamicCache(config=config)
        return EncoderDecoderCache(own, cache.cross_attention_cache) if self.prefix else own

    def __call__(self, input_ids: Tensor, next_sequence_length: int | None = None, **inputs: Any) -> dict[str, Any]:
        mask_name, positions_name = f"{self.prefix}attention_mask", f"{self.prefix}position_ids"
        mask, positions = inputs.get(mask_name), inputs.get(positions_name)
        if mask is not None and positions is None and _preparer(self.model) == _WHISPER:
            positions = (mask.long().cumsum(-1) - 1) * (mask != 0)  # It would read them off the mask's far end.
        if positions is not None:
            inputs[positions_name] = self._new_tokens(positions)
        if mask is not None or not self.prefix:
            inputs[mask_name] = self._mask(torch.ones_like(input_ids) if mask is None else mask)
        input_ids = self._new_tokens(input_ids)
        self.has_started = True
        return self.model.prepare_inputs_for_generation(input_ids, **inputs)

    def _new_tokens(self, x: Tensor) -> Tensor:
        return (x[..., -1:] if self.has_started else pad(x, (self.padding, 0))).contiguous().to(self.device)

    def _mask(self, mask: Tensor) -> Tensor | None:
        if is_recurrent(self.model):
            return None if self.has_started else self._new_tokens(mask)
        if not self.has_started and family_of(self.model).hybrid:  # Its delta layers take the mask's last columns.
            return self._new_tokens(mask)
        return pad(mask, (self.padding, max(0, self.capacity - self.padding - mask.shape[1]))).to(self.device)
