"""The GSA model classes."""

import re
from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..recurrent.backbone import Backbone
from ..recurrent.cache import LayerState, Shapes
from ..recurrent.causal_lm import CausalLM
from ..recurrent.classifier import Classifier
from ..recurrent.layers import Request, projection
from ..recurrent.loading import RecurrentPreTrainedModel, Tensors
from .block import GSABlock, linear
from .config import GSAConfig

_NORM_OF_2024 = re.compile(r"\.(attn|mlp)\.norm\.weight$")


class _GSA(RecurrentPreTrainedModel):
    config: GSAConfig
    base_model_prefix = "model"
    _no_split_modules = ["GSABlock"]  # noqa: RUF012

    def __init__(self, config: Any) -> None:
        # Once flash-linear-attention is imported, AutoConfig may return its class, which has the same keys.
        if isinstance(config, PreTrainedConfig) and not isinstance(config, GSAConfig) and config.model_type == "gsa":
            config = GSAConfig.from_dict(config.to_dict())
        super().__init__(config)

    def _converted(self, stored: Tensors) -> Tensors | None:
        """The 2024 layout keeps each norm inside the module that it feeds, and `up_proj` below `gate_proj`."""
        tensors = {_NORM_OF_2024.sub(r".\1_norm.weight", name): tensor for name, tensor in stored.items()}
        width = self.base_model.layers[0].mlp.up_proj.out_features
        for name, tensor in stored.items():
            up = name.replace(".mlp.gate_proj.weight", ".mlp.up_proj.weight")
            if up not in stored and tensor.shape[:1] == (2 * width,):
                # Each half gets its own memory, or they could not be saved as two tensors.
                tensors[name], tensors[up] = (half.clone() for half in tensor.chunk(2))
        return None if tensors.keys() == stored.keys() else tensors


class GSAModel(_GSA, Backbone):
    """Gated Slot Attention without a head."""

    _keys_to_ignore_on_load_unexpected = [r"^lm_head\.weight$"]  # noqa: RUF012

    def __init__(self, config: GSAConfig) -> None:
        super().__init__(config)
        config = self.config
        self.embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(GSABlock(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.post_init()

    def _state_shapes(self) -> Shapes:
        config = self.config
        heads, key, value, slots = config._head_sizes()
        widths = (config.num_heads * key, heads * key, heads * value) if config.use_short_conv else ()
        return (heads, key, slots), (heads, slots, value), *((config.conv_size - 1, width) for width in widths)

    def _run_layers(
        self, hidden: Tensor, request: Request, states: Sequence[LayerState], trace: list[Tensor] | None
    ) -> tuple[Tensor, list[LayerState]]:
        new_states = []
        for layer, state in zip(self.layers, states, strict=True):
            if trace is not None:
                trace.append(hidden)
            hidden, *new_state = layer(hidden, request, *state)
            new_states.append(tuple(new_state))
        return self.norm(hidden), new_states


class GSAForCausalLM(_GSA, CausalLM):
    """Gated Slot Attention as a language model."""

    _tied_weights_keys = {"lm_head.weight": "model.embeddings.weight"}  # noqa: RUF012

    def __init__(self, config: GSAConfig) -> None:
        super().__init__(config)
        self.model = GSAModel(self.config)
        self.lm_head = linear(self.config, config.hidden_size, config.vocab_size)
        self.post_init()


class GSAForSequenceClassification(_GSA, Classifier):
    """Gated Slot Attention as a classifier or a reward model."""

    def __init__(self, config: GSAConfig) -> None:
        super().__init__(config)
        self.num_labels = cast(int, config.num_labels)
        self.model = GSAModel(self.config)
        self.score = projection(config.hidden_size, self.num_labels, gain=0.1)
        self.post_init()
