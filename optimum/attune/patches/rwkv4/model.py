"""The forward pass of `RwkvModel`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.rwkv.modeling_rwkv import RwkvModel, RwkvOutput

from ...backends.registry import requested_name
from ...models.recurrent.layout import layout_of
from ..state import STATE
from .documents import boundaries
from .layers import checkpoints_state
from .state import EMPTY, Carry, join_state, split_state


class HeadInputs(NamedTuple):
    """Passes as `state` through `RwkvForCausalLM.forward`, which hands that on and drops the rest."""

    state: Any
    attention_mask: Tensor | None
    kwargs: dict[str, Any]


def model_forward(
    self: RwkvModel,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    state: Any = None,
    use_cache: bool | None = None,
    output_attentions: bool | None = None,
    output_hidden_states: bool | None = None,
    return_dict: bool | None = None,
    **kwargs: Any,
) -> tuple | RwkvOutput:
    if isinstance(state, HeadInputs):
        state, attention_mask, kwargs = state
    if (input_ids is None) == (inputs_embeds is None):
        raise ValueError("pass exactly one of input_ids and inputs_embeds")
    config = self.config
    if use_cache is None:
        use_cache = config.use_cache and not self.training
    if output_attentions is None:
        output_attentions = config.output_attentions
    if output_hidden_states is None:
        output_hidden_states = config.output_hidden_states

    hidden = self.embeddings(input_ids) if inputs_embeds is None else inputs_embeds
    device = hidden.device
    mask = None if attention_mask is None else _new_tokens_mask(attention_mask, hidden, state is not None)
    options = getattr(self, STATE).options
    positions = kwargs.get("position_ids")
    documents = kwargs.get("cu_seqlens", kwargs.get("cu_seq_lens_q"))
    layout = layout_of(
        hidden, mask, None if options.split_documents is False else positions, documents, carried=state is not None
    )
    cu_seqlens = None if layout.starts is None else boundaries(layout.starts, hidden.shape[0])
    before = [EMPTY] * len(self.blocks) if state is None else split_state(state, self, hidden.shape[0])
    wanted = bool(use_cache) or state is not None
    backend = options.backend
    if not torch.compiler.is_compiling():
        backend = requested_name(backend)
    # Outside training the residual stream is halved every few blocks, and later blocks add to it at that scale.
    # Quantised weights that transformers has divided hold the scale already, in training too.
    in_weights = self.layers_are_rescaled
    period = config.rescale_every if in_weights or not self.training else 0

    scale = 1.0
    after, hidden_states, attentions = [], [], []
    for index, block in enumerate(self.blocks):
        carry = Carry(before[index], wanted, layout, cu_seqlens, scale, backend)
        if checkpoints_state(block, carry):  # Some versions of transformers would add their own in `__call__`.
            results = nn.Module.__call__(block, hidden, state=carry, output_attentions=output_attentions)
        else:
            results = block(hidden, state=carry, use_cache=False, output_attentions=output_attentions)
        hidden, carry, attention = results
        after.append(carry.tensors)
        attentions.append(attention)
        if period > 0 and (index + 1) % period == 0:
            hidden = hidden * 0.5
            scale = scale if in_weights else scale * 0.5
        if output_hidden_states:
            hidden_states.append(hidden)
    hidden = self.ln_out(hidden)

    output = RwkvOutput(
        last_hidden_state=hidden,
        state=join_state(after, device) if wanted else None,
        hidden_states=(*hidden_states, hidden) if output_hidden_states else None,
        attentions=tuple(attentions) if output_attentions else None,
    )
    return output if (config.return_dict if return_dict is None else return_dict) else output.to_tuple()


def _new_tokens_mask(mask: Tensor, hidden: Tensor, has_past: bool) -> Tensor:
    """Bool `[B, T]`. With a state the mask may cover the earlier tokens too, as it does in `generate`."""
    batch, length = hidden.shape[:2]
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor, got {type(mask).__name__}")
    fits = mask.dim() == 2 and mask.shape[0] == batch
    if not fits or mask.shape[1] < length or (mask.shape[1] > length and not has_past):
        raise ValueError(
            f"attention_mask must have shape [batch, tokens] = {[batch, length]}, and may be longer only with a state, "
            f"got {list(mask.shape)}"
        )
    return mask[:, mask.shape[1] - length :].to(hidden.device, torch.bool).contiguous()
