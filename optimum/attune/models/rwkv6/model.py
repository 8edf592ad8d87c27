"""The RWKV-6 model classes."""

import os
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ...ops._checks import autocast_is_on
from ..recurrent.backbone import Backbone
from ..recurrent.cache import LayerState, Shapes
from ..recurrent.causal_lm import CausalLM
from ..recurrent.classifier import Classifier
from ..recurrent.layers import Request, projection
from ..recurrent.loading import RecurrentPreTrainedModel, Tensors
from .block import Rwkv6Block, StreamLayerNorm
from .config import Rwkv6Config
from .pth import is_pth, read_pth, usual_size


class _Rwkv6(RecurrentPreTrainedModel):
    config: Rwkv6Config
    base_model_prefix = "rwkv"
    _no_split_modules = ["Rwkv6Block"]  # noqa: RUF012

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load as any transformers model does, or from the path of a BlinkDL `.pth` file."""
        path = pretrained_model_name_or_path
        if not is_pth(path):
            return super().from_pretrained(path, *args, **kwargs)
        fields, tensors = read_pth(path)
        config = kwargs.pop("config", None)
        if config is None:
            dtypes: dict[str, Any] = {name: kwargs.pop(name) for name in ("dtype", "torch_dtype") if name in kwargs}
            config, kwargs = Rwkv6Config.from_dict(fields, return_unused_kwargs=True, **kwargs)
            kwargs.update(dtypes)
        elif not isinstance(config, PreTrainedConfig):
            config = Rwkv6Config.from_pretrained(config)
        loaded = super().from_pretrained(None, *args, config=config, state_dict=tensors, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded  # a pair with `output_loading_info`
        model.name_or_path = model.config.name_or_path = os.fspath(path)
        return loaded

    def add_learned_state(self) -> None:
        """Give each layer a `time_state` parameter to start from, zero at first, if it has none. It is saved too."""
        for block in self.base_model.blocks:
            if block.attention.time_state is None:
                block.attention.make_state()
        self.config.learned_state = self.base_model.config.learned_state = True

    def _fit_to(self, stored: Tensors) -> None:
        config = self.config
        config.mix_rank = config.mix_rank or usual_size(stored, {"time_maa_w2": 1})
        config.decay_rank = config.decay_rank or usual_size(stored, {"time_decay_w1": 1, "time_decay_w2": 0})
        for block in self.base_model.blocks:
            if block.attention.ranks != (config.mix_rank, config.decay_rank):
                block.attention.make_low_rank_factors(config)
        if any(name.endswith(".time_state") for name in stored):
            self.add_learned_state()


class Rwkv6Model(_Rwkv6, Backbone):
    """RWKV-6 without a head."""

    _keys_to_ignore_on_load_unexpected = [r"^head\.weight$"]  # noqa: RUF012

    def __init__(self, config: Rwkv6Config) -> None:
        super().__init__(config)
        self.embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(Rwkv6Block(config, index) for index in range(config.num_hidden_layers))
        self.ln_out = StreamLayerNorm(config.hidden_size, eps=1e-5)
        self.post_init()

    def _state_shapes(self) -> Shapes:
        channels, size = self.config.hidden_size, self.config.head_size
        return (channels,), (channels // size, size, size), (channels,)

    def _run_layers(
        self, hidden: Tensor, request: Request, states: Sequence[LayerState], trace: list[Tensor] | None
    ) -> tuple[Tensor, list[LayerState]]:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if autocast_is_on(device) else hidden.dtype
        every = self.config.rescale_every if dtype == torch.float16 else 0
        shrink, new_states = 1.0, []
        for index, (block, state) in enumerate(zip(self.blocks, states, strict=True)):
            if every > 0 and index > 0 and index % every == 0:
                hidden, shrink = hidden / 2, shrink / 2
            if trace is not None:
                trace.append(hidden if shrink == 1 else hidden.float() / shrink)
            hidden, *new_state = block(hidden, request, shrink, *state)
            new_states.append(tuple(new_state))
        return self.ln_out(hidden, shrink), new_states


class Rwkv6ForCausalLM(_Rwkv6, CausalLM):
    """RWKV-6 as a language model."""

    _tied_weights_keys = {"head.weight": "rwkv.embeddings.weight"}  # noqa: RUF012

    def __init__(self, config: Rwkv6Config) -> None:
        super().__init__(config)
        self.rwkv = Rwkv6Model(config)
        self.head = projection(config.hidden_size, config.vocab_size, gain=0.5)
        self.post_init()

    def get_output_embeddings(self) -> nn.Module:
        return self.head

    def set_output_embeddings(self, new_embeddings: Any) -> None:
        self.head = new_embeddings


class Rwkv6ForSequenceClassification(_Rwkv6, Classifier):
    """RWKV-6 as a classifier or a reward model."""

    def __init__(self, config: Rwkv6Config) -> None:
        super().__init__(config)
        self.num_labels = cast(int, config.num_labels)
        self.rwkv = Rwkv6Model(config)
        self.score = projection(config.hidden_size, self.num_labels, gain=0.1)
        self.post_init()
