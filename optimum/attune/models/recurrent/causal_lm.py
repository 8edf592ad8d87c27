"""The language-model head, and generation from a recurrent state."""

from typing import Any

from torch import Tensor
from transformers import GenerationMixin
from transformers.generation import GenerationMode
from transformers.utils import can_return_tuple

from .backbone import State
from .cache import RecurrentCache
from .loading import RecurrentPreTrainedModel
from .outputs import CACHE, CausalLMOutput, carried_over


class CausalLM(RecurrentPreTrainedModel, GenerationMixin):
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        state: State | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutput:
        """The base model's arguments, and two more.

        Args:
            labels: `[B, T]`, aligned with the input; -100 is not scored.
            logits_to_keep: How many of the last positions get logits (0 is all), or the positions themselves.
        """
        inputs = {"inputs_embeds": inputs_embeds, "state": state, "position_ids": position_ids}
        output = self.base_model(input_ids, attention_mask, return_dict=True, **inputs, **kwargs)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.get_output_embeddings()(output.last_hidden_state[:, kept])
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs)
        return CausalLMOutput(loss=loss, logits=logits, **carried_over(output))

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: Any, generation_mode: Any, batch_size: int, max_cache_length: int
    ) -> Any:
        """A cache covers the start of the prompt, as in any model. A `state` comes before the prompt."""
        if generation_mode == GenerationMode.ASSISTED_GENERATION or generation_config.is_assistant:
            raise ValueError(f"assisted generation is not supported: {type(self).__name__} cannot take a token back")
        model_kwargs.pop("position_ids", None)  # They would be read as the boundaries of documents.
        state, given = model_kwargs.pop("state", None), model_kwargs.pop(CACHE, None)
        if isinstance(given, (list, tuple)):
            raise TypeError(
                "a list of tensors does not say how much of the prompt it has seen: "
                "pass it as state=, with only the new tokens"
            )
        cache = self.base_model._cache_for(batch_size, state, given)
        if cache is None and generation_config.prefill_chunk_size:
            cache = self.base_model._empty_cache()
        if cache is not None:
            if state is not None:
                cache = RecurrentCache(cache.layers)
            copies = max(generation_config.num_beams, generation_config.num_return_sequences)
            model_kwargs[CACHE] = cache._mapped(lambda part: part.repeat_interleave(copies, dim=0))
        arguments = (generation_config, model_kwargs, generation_mode, batch_size, max_cache_length)
        return super()._prepare_cache_for_generation(*arguments)  # type: ignore[misc]

    def _prefill(self, input_ids: Any, generation_config: Any, model_kwargs: Any, *args: Any, **kwargs: Any) -> Any:
        cache, embeds, mask = (model_kwargs.get(name) for name in (CACHE, "inputs_embeds", "attention_mask"))
        length = (mask if mask is not None else input_ids if embeds is None else embeds).shape[1]
        if cache is not None and cache.tokens and (length <= cache.tokens or not generation_config.use_cache):
            raise ValueError(
                f"a cache needs use_cache=True and a prompt that goes on beyond the {cache.tokens} tokens it has seen; "
                "to give only new tokens, pass it as state="
            )
        return super()._prefill(input_ids, generation_config, model_kwargs, *args, **kwargs)  # type: ignore[misc]

    def _reorder_cache(self, cache: RecurrentCache | None, beams: Tensor) -> RecurrentCache | None:
        return cache and cache._mapped(lambda part: part.index_select(0, beams.to(part.device)))
