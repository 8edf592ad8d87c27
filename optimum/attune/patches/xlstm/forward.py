"""The forward pass of `xLSTMModel`. The cache moves on to new tensors, and its old ones keep their values."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.xlstm.modeling_xlstm import xLSTMCache, xLSTMModel, xLSTMOutput
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs


def xlstm_forward(model: xLSTMModel, /, *args: Any, **kwargs: Any) -> Any:
    if "cache_params" in kwargs:  # its name in earlier versions of transformers
        kwargs.setdefault("cache", kwargs.pop("cache_params"))
    return _forward(model, *args, **kwargs)


@merge_with_config_defaults
@capture_outputs
def _forward(
    self: xLSTMModel,
    input_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    cache: Any = None,
    use_cache: bool | None = None,
    **kwargs: Any,
) -> xLSTMOutput:
    if (input_ids is None) == (inputs_embeds is None):
        raise ValueError("pass exactly one of input_ids and inputs_embeds")
    config = self.config
    hidden: Any = self.embeddings(input_ids) if inputs_embeds is None else inputs_embeds
    batch, length = hidden.shape[:2]
    if cache is None and use_cache:
        cache = xLSTMCache(config, batch, dtype=hidden.dtype, device=hidden.device)

    collects = kwargs.get("output_hidden_states")
    if collects is None:
        collects = config.output_hidden_states
    if self.training or collects or length <= config.max_inference_chunksize:
        hidden = _through_blocks(self, hidden, cache)
    else:
        # As on stock, a very long evaluation runs in pieces and records no graph, to bound its memory.
        cache = xLSTMCache(config, batch, device=hidden.device) if cache is None else cache
        with torch.no_grad():
            pieces = hidden.split(config.max_inference_chunksize, dim=1)
            hidden = torch.cat([_through_blocks(self, piece, cache).to(piece) for piece in pieces], dim=1)
    if use_cache:
        cache.seqlen_offset = cache.seqlen_offset + length
    return xLSTMOutput(self.out_norm(hidden), cache)


def _through_blocks(model: xLSTMModel, hidden: Tensor, cache: Any) -> Tensor:
    for index, block in enumerate(model.blocks):
        before = None if cache is None else cache.rnn_state[index]
        hidden, after = block(hidden, before)
        if before is not None:
            # A last state is a slice of the states of all chunks, which a view would keep alive.
            kept = tuple(new.to(old).contiguous() for new, old in zip(after, before, strict=True))
            cache.rnn_state = {**cache.rnn_state, index: kept}
            cache.rnn_state_initial = False
    return hidden
