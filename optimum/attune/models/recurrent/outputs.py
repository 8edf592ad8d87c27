"""transformers' usual outputs, with `state` as a second way to read the cache."""

from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor
from transformers import modeling_outputs

# transformers 5.17 calls it `past_key_values`; later versions call it `cache`.
_FIELDS = {field.name for field in fields(modeling_outputs.BaseModelOutputWithPast)}
CACHE = "cache" if "cache" in _FIELDS else "past_key_values"


class _WithState:
    @property
    def state(self) -> list[Tensor] | None:
        """The state after the last token, each part with the batch axis first and the layer axis last."""
        cache = getattr(self, CACHE)
        return None if cache is None else cache.state


@dataclass
class BackboneOutput(modeling_outputs.BaseModelOutputWithPast, _WithState):
    pass


@dataclass
class CausalLMOutput(modeling_outputs.CausalLMOutputWithPast, _WithState):
    pass


@dataclass
class ClassifierOutput(modeling_outputs.SequenceClassifierOutputWithPast, _WithState):
    pass


def carried_over(output: BackboneOutput) -> dict[str, Any]:
    """The fields that a head's output takes from the backbone's."""
    return {CACHE: getattr(output, CACHE), "hidden_states": output.hidden_states}
