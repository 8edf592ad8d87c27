"""The model under check: how to call it, and how to read what it returns."""

import inspect
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import OptimizedModule
from torch.nn.parallel import DataParallel, DistributedDataParallel
from transformers import PreTrainedModel

from .. import _compat
from ..integrations.ddp import constants_of
from .made_up import made_up_inputs
from .tracing import held_tensors, tensors_in

Inputs = dict[str, Any]

_STATES = ("past_key_values", "cache_params", "cache", "state", "mems", "past_buckets_states")
# A plain module returns its state last in a tuple, and takes it back under one of these names.
_PLAIN_STATES = (*_STATES, "states", "initial_state", "hidden", "hx")
_SEQUENCES = ("input_ids", "inputs_embeds")


class Subject:
    def __init__(self, model: nn.Module, inputs: Mapping[str, Any] | None) -> None:
        _require_checkable(model, inputs)
        self.model = self.runner = model
        self._ddp: Any = None
        # These wrappers add only threads, processes or a compiler, none of which a check may start.
        while isinstance(self.runner, (DataParallel, DistributedDataParallel, OptimizedModule)):
            self._ddp = self.runner if isinstance(self.runner, DistributedDataParallel) else self._ddp
            self.runner = next(self.runner.children())
        self._core: Any = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
        self._names, takes_any = _parameters(self.runner)
        if takes_any and self._core is not None:
            names, takes_any = _parameters(self._core)
            has_setting = takes_any and hasattr(self._core.config.get_text_config(), "use_cache")
            self._names |= names | ({"use_cache"} if has_setting else set())
        self.is_made_up = inputs is None
        self.inputs = self._made_up() if inputs is None else dict(inputs)
        self.has_cache = "use_cache" in self._names
        self._states = [name for name in (_STATES if self._core else _PLAIN_STATES) if name in self._names]
        self.takes_state = bool(self._states)
        # transformers' encoders take a cache because they can be configured as decoders.
        self.must_return_state = self.takes_state and self._core is None

    def _made_up(self) -> Inputs:
        if self._core is None:
            raise ValueError(
                f"inputs can be made up only for transformers models; give {type(self.model).__name__}'s as a dict "
                f"of its forward's keyword arguments ({', '.join(sorted(self._names))})"
            )
        return {name: value for name, value in made_up_inputs(self._core).items() if name in self._names}

    def constants(self) -> dict[str, Tensor]:
        """Copies of the buffers that `patch` keeps out of the broadcast for as long as they stay unchanged."""
        with _compat.DisableTorchDispatch():
            return {name: buffer.detach().clone() for name, buffer in constants_of(self.runner).items()}

    def broadcast_buffers(self, constants: dict[str, Tensor]) -> list[Tensor]:
        """The buffers that DistributedDataParallel overwrites before a forward pass, given earlier `constants()`."""
        if self._ddp is not None and not self._ddp.will_sync_module_buffers():
            return []
        ignored = getattr(self.runner, "_ddp_params_and_buffers_to_ignore", ())
        buffers = {name: buffer for name, buffer in self.runner.named_buffers() if name not in ignored}
        with _compat.DisableTorchDispatch():
            return [it for name, it in buffers.items() if name not in constants or not torch.equal(it, constants[name])]

    def state_in(self, output: Any, inputs: Inputs) -> Inputs:
        """The state to hand to the next call, by its keyword; empty if there is none."""
        if isinstance(output, Mapping):
            returned = {name: output.get(name) for name in self._states}
        elif self._core is None and isinstance(output, (tuple, list)) and len(output) > 1:
            returned = dict.fromkeys(self._states[:1], output[-1])
        else:
            returned = {}
        given = {name: inputs.get(name) for name in self._states}
        return {name: state for source in (given, returned) for name, state in source.items() if state is not None}

    def scores(self, output: Any) -> list[Tensor]:
        """The model's loss, or else every result but its state that a loss could be computed from."""
        if not isinstance(output, (Tensor, Mapping, tuple, list)):
            output = getattr(output, "__dict__", {})
        if isinstance(output, Mapping):
            if isinstance(output.get("loss"), Tensor):
                output = output["loss"]
            else:
                output = [value for name, value in output.items() if name not in self._states]
        return [tensor for tensor in tensors_in(output) if tensor.requires_grad]

    def segments(self, inputs: Inputs, with_halves: bool) -> list[Inputs]:
        """Calls that continue one another: the parts of a text, or else the same inputs twice.

        The last token goes by itself, since caches have other code for one token than for several.
        """
        if self._core is not None and "return_dict" in inputs:
            inputs = {**inputs, "return_dict": True}
        is_decoder_side = self._core is not None and self._core.config.is_encoder_decoder
        prefix = "decoder_" if is_decoder_side else ""
        names = [prefix + name for name in _SEQUENCES] + ["labels"] * is_decoder_side
        source = next((name for name in names if isinstance(inputs.get(name), Tensor)), None)
        if source is None or inputs[source].ndim < 2 or (length := inputs[source].shape[1]) < 2:
            return [inputs, _without(inputs, prefix + "attention_mask")]
        # Some models want a mask over the cached tokens too, and Mamba would broadcast one token to such a mask.
        inputs = _without(inputs, prefix + "attention_mask")
        if source != "labels":  # A segment may have no token to score.
            inputs = _without(inputs, "labels")
        per_token = [
            name
            for name, value in inputs.items()
            if isinstance(value, Tensor) and value.shape[1:2] == (length,) and name not in self._states
            if name.startswith(prefix) or name == source
        ]
        cuts = sorted({0, length // 2 * with_halves, length - 1, length})
        return [
            inputs | {name: inputs[name][:, start:end].contiguous() for name in per_token}
            for start, end in itertools.pairwise(cuts)
        ]


def _without(inputs: Inputs, name: str) -> Inputs:
    return {key: value for key, value in inputs.items() if key != name}


def _parameters(module: nn.Module) -> tuple[set[str], bool]:
    """The names that `forward` takes, and whether it takes any other."""
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except ValueError:  # TorchScript
        return set(), False
    named = {it.name for it in parameters if it.kind in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY)}
    return named, any(it.kind is it.VAR_KEYWORD for it in parameters)


def _require_checkable(model: object, inputs: object) -> None:
    if not isinstance(model, nn.Module):
        hint = "; load it first, or run `optimum-cli attune check`" if isinstance(model, str) else ""
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}{hint}")
    if inputs is not None and not (isinstance(inputs, Mapping) and all(isinstance(name, str) for name in inputs)):
        raise TypeError(f"inputs must be a dict of the forward's keyword arguments, got {type(inputs).__name__}")
    for module, name, tensor in held_tensors(model):
        where = f"{type(module).__name__}.{name}"
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{where} is not initialised yet; run the model once before checking it")
        if tensor.is_meta:
            raise ValueError(f"{where} is on the meta device; check a model whose weights are all loaded")
        if hasattr(tensor, "_local_tensor") or hasattr(tensor, "ds_id") or hasattr(tensor, "_fsdp_flattened"):
            raise ValueError(f"{where} is sharded; a check runs in one process, so make it before sharding")
