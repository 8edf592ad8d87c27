"""A stack of recurrent layers, with transformers' arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import can_return_tuple

from ...backends.registry import requested_name
from .cache import LayerState, RecurrentCache, Shapes, checked_cache
from .layers import Request
from .layout import layout_of
from .loading import RecurrentPreTrainedModel
from .outputs import CACHE, BackboneOutput

State = Sequence[Tensor | None] | RecurrentCache


class Backbone(RecurrentPreTrainedModel):
    _input_embed_layer = "embeddings"
    embeddings: nn.Embedding
    split_documents = True  # `patch` may switch it off for calls with a mask

    def _state_shapes(self) -> Shapes:
        raise NotImplementedError

    def _run_layers(
        self, hidden: Tensor, request: Request, states: Sequence[LayerState], trace: list[Tensor] | None
    ) -> tuple[Tensor, list[LayerState]]:
        """The normalised output and each layer's new state. Each layer's input is added to `trace`."""
        raise NotImplementedError

    def _cache_for(self, batch: int, *given: object) -> RecurrentCache | None:
        found = [one for one in given if one is not None]
        if len(found) > 1:
            raise ValueError("pass only one of state, cache and past_key_values")
        return checked_cache(found[0], self._state_shapes(), self.config.num_hidden_layers, batch) if found else None

    def _empty_cache(self) -> RecurrentCache:
        return RecurrentCache(((None,) * len(self._state_shapes()),) * self.config.num_hidden_layers)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        state: State | None = None,
        position_ids: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        **kwargs: Any,
    ) -> BackboneOutput:
        """Run new tokens.

        Args:
            input_ids: `[B, T]`.
            attention_mask: `[B, T]`, 0 for tokens to skip, wherever they are. Columns for earlier tokens may lead.
            inputs_embeds: `[B, T, C]`, in place of `input_ids`.
            state: An earlier output's `state` or cache; also taken as `cache` or `past_key_values`. It is only read.
            position_ids: `[B, T]`. With no state, a document starts where they start again; with no mask, at any jump.
            cu_seqlens: `[N + 1]` boundaries of the documents in a single row; also taken as `cu_seq_lens_q`.
            use_cache: Whether to return the state after the last token.
            output_hidden_states: Whether to return each layer's input, and the normalised output.
            output_attentions: Refused: a recurrence has no attention weights.
        """
        if output_attentions:
            raise ValueError(f"output_attentions is not supported: {type(self).__name__} has no attention weights")
        hidden = self._embedded(input_ids, inputs_embeds)
        batch, length = hidden.shape[:2]
        cache = self._cache_for(batch, state, kwargs.get("cache"), kwargs.get("past_key_values"))
        cu_seqlens = kwargs.get("cu_seq_lens_q") if cu_seqlens is None else cu_seqlens
        if attention_mask is not None and not self.split_documents:
            position_ids = None
        request = Request(
            layout_of(hidden, attention_mask, position_ids, cu_seqlens, carried=cache is not None),
            keep_state=bool(self.config.use_cache if use_cache is None else use_cache),
            backend=None if torch.compiler.is_compiling() else requested_name(),
        )
        cache = cache or self._empty_cache()
        traced = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        trace: list[Tensor] | None = [] if traced else None
        hidden, states = self._run_layers(hidden, request, cache.layers, trace)
        after: Any = RecurrentCache(tuple(states), cache.tokens + length) if request.keep_state else None
        hidden_states: Any = None if trace is None else (*trace, hidden)
        return BackboneOutput(**{"last_hidden_state": hidden, CACHE: after, "hidden_states": hidden_states})

    def _embedded(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("pass exactly one of input_ids and inputs_embeds")
        if input_ids is not None and (input_ids.dim() != 2 or input_ids.shape[1] == 0):
            raise ValueError(f"input_ids must have shape [B, T] with at least one token, got {list(input_ids.shape)}")
        hidden = self.embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        if hidden.dim() != 3 or hidden.shape[1] == 0 or hidden.shape[2] != self.config.hidden_size:
            raise ValueError(
                f"inputs_embeds must have shape [B, T, {self.config.hidden_size}] with at least one token, "
                f"got {list(hidden.shape)}"
            )
        return hidden
