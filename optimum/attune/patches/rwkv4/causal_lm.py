"""What `RwkvForCausalLM` lacks: it drops masks and packing, and `generate` loses track of its state."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import UnbatchedClassifierFreeGuidanceLogitsProcessor
from transformers.models.rwkv.modeling_rwkv import RwkvForCausalLM

from ..._pickles import stored_as
from ..state import STATE, Wrapper
from .model import HeadInputs


def causal_lm_forward(
    self: RwkvForCausalLM,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    state: Any = None,
    labels: Tensor | None = None,
    use_cache: bool | None = None,
    output_attentions: bool | None = None,
    output_hidden_states: bool | None = None,
    return_dict: bool | None = None,
    logits_to_keep: int | Tensor = 0,
    **kwargs: Any,
) -> Any:
    """The arguments are spelled out because `generate` and `Trainer` read them from the signature."""
    if (attention_mask is not None or kwargs) and hasattr(self.rwkv, STATE):
        state = HeadInputs(state, attention_mask, kwargs)
    options = (use_cache, output_attentions, output_hidden_states, return_dict, logits_to_keep)
    return RwkvForCausalLM.forward(self, input_ids, attention_mask, inputs_embeds, state, labels, *options, **kwargs)


@stored_as("rwkv4 expand")
def expand_inputs(expand: Wrapper, self: RwkvForCausalLM, expand_size: int = 1, *args: Any, **kwargs: Any) -> Any:
    """Give each beam or sample of a prompt that prompt's state."""
    if expand_size > 1 and kwargs.get("state") is not None:
        kwargs["state"] = _on_rows(kwargs["state"], lambda part: part.repeat_interleave(expand_size, dim=0))
    return expand(self, expand_size, *args, **kwargs)


@stored_as("rwkv4 reorder")
def reorder_state(_: None, self: RwkvForCausalLM, state: list[Tensor] | None, beams: Tensor) -> list[Tensor] | None:
    return None if state is None else _on_rows(state, lambda part: part.index_select(0, beams.to(part.device)))


@stored_as("rwkv4 update")
def update_inputs(
    update: Wrapper, self: RwkvForCausalLM, outputs: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """Without the cache every step reads all tokens again, so it must start from the caller's state again."""
    start = inputs.get("state")
    inputs = update(self, outputs, inputs, *args, **kwargs)
    if start is not None and not inputs.get("use_cache", True):
        inputs["state"] = start
    return inputs


@stored_as("rwkv4 processors")
def logits_processors(make: Wrapper, self: RwkvForCausalLM, *args: Any, **kwargs: Any) -> Any:
    """Guidance hands only an attention cache back to its unconditional pass, so that pass keeps its own state."""
    processors = make(self, *args, **kwargs)
    for processor in processors:
        if isinstance(processor, UnbatchedClassifierFreeGuidanceLogitsProcessor) and processor.model is self:
            processor.model = _keeping_state(self)
    return processors


def _keeping_state(model: RwkvForCausalLM) -> Callable[..., Any]:
    state = None

    def call(input_ids: Tensor, attention_mask: Tensor, use_cache: bool, **attention_cache: Any) -> Any:
        nonlocal state
        output = model(input_ids, attention_mask=attention_mask, state=state, use_cache=use_cache)
        state = output.state
        return output

    return call


def _on_rows(state: list[Tensor], change: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """A single row stands for all, and stays."""
    return [part if len(part) == 1 else change(part) for part in state]
