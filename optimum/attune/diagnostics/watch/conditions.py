"""What a forward pass depends on besides its inputs and weights: random state, autocast, mode and statistics."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .values import is_plain
from .wrappers import plain_name

_HOST = torch.device("cpu")
_STATISTIC_BYTES = 2**20  # A larger buffer is saved with the weights, as the step left it.
_ACCELERATE_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}


class Conditions:
    """Reads and sets them for one model."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modules = {plain_name(name): module for name, module in model.named_modules()}
        self.devices = list(dict.fromkeys(x.device for x in model.parameters() if not x.is_meta)) or [_HOST]
        self._generators = {"host": _HOST} | {
            f"{device.type}.{place}": device for place, device in enumerate(self.devices) if device != _HOST
        }
        # A forward pass may update these, and a failing one spoils them.
        self._statistics = {
            f"{path}.{name}": (module, name)
            for path, module in self._modules.items()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set and _may_be_a_statistic(buffer)
        }

    def capture(self, tensors: dict[str, Tensor], prefix: str) -> dict[str, Any]:
        """Return them as JSON, and put their tensors in `tensors`. This waits for no device."""
        buffers = {path: module._buffers.get(name) for path, (module, name) in self._statistics.items()}
        held = {path: buffer.detach() for path, buffer in buffers.items() if buffer is not None}
        keys = {path: f"{prefix}.buffer.{path}" for path in held}
        if held:
            tensors.update(zip(keys.values(), torch._foreach_mul(list(held.values()), 1), strict=True))  # One launch.
        for name, device in self._generators.items():
            state = torch.get_rng_state() if device == _HOST else torch.get_device_module(device).get_rng_state(device)
            tensors[f"{prefix}.{name}"] = state
        numpy_state: Any = np.random.get_state(legacy=False)
        training = self._model.training
        return {
            "torch_random": {name: f"{prefix}.{name}" for name in self._generators},
            "python_random": random.getstate(),
            "numpy_random": _listed(numpy_state),
            "autocast": self._autocast(),
            "buffers": keys,
            "training": training,
            "other_mode": [name for name, module in self._modules.items() if module.training != training],
        }

    @contextlib.contextmanager
    def applied(self, saved: dict[str, Any], tensors: dict[str, Tensor]) -> Iterator[None]:
        """Autocast ends with the block. The rest stays, for the backward pass to recompute with."""
        self._set(saved, tensors)
        for path in saved["buffers"].keys() & self._statistics.keys():
            module, name = self._statistics[path]
            module._buffers[name] = tensors[saved["buffers"][path]].to(getattr(module, name).device, copy=True)
        dtype = saved["autocast"] and getattr(torch, saved["autocast"])
        with torch.autocast(self.devices[0].type, dtype=dtype, enabled=dtype is not None):
            yield

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Whatever the block does to them is undone, to any buffer too."""
        tensors: dict[str, Tensor] = {}
        saved = self.capture(tensors, "kept")
        with contextlib.ExitStack() as stack, torch.autocast(self.devices[0].type, enabled=False):
            stack.callback(self._set, saved, tensors)
            for module in self._modules.values():
                for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                    stack.callback(module._buffers.__setitem__, name, buffer)
                    module._buffers[name] = buffer.detach().clone()
            yield

    def _set(self, saved: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        for name, key in saved["torch_random"].items():
            if (device := self._generators.get(name)) == _HOST:
                torch.set_rng_state(tensors[key])
            elif device is not None:
                torch.get_device_module(device).set_rng_state(tensors[key], device)
        version, state, gaussian = saved["python_random"]
        random.setstate((version, tuple(state), gaussian))
        if saved["numpy_random"]["bit_generator"] == np.random.get_state(legacy=False)["bit_generator"]:
            np.random.set_state(saved["numpy_random"])
        others = set(saved["other_mode"])
        for name, module in self._modules.items():
            module.training = saved["training"] != (name in others)
        self._model.training = saved["training"]

    def _autocast(self) -> str | None:
        # Accelerate turns autocast on inside `forward`, after the hooks have run.
        if "_original_forward" in vars(self._model) and (state := sys.modules.get("accelerate.state")):
            precision = state.AcceleratorState._shared_state.get("_mixed_precision")
            if precision in _ACCELERATE_DTYPES:
                return _ACCELERATE_DTYPES[precision]
        device_type = self.devices[0].type
        if torch.is_autocast_enabled(device_type):
            return str(torch.get_autocast_dtype(device_type)).removeprefix("torch.")
        return None


def _may_be_a_statistic(buffer: Tensor) -> bool:
    is_computed = buffer.is_floating_point() and buffer.element_size() > 1 and not buffer.is_meta
    return is_computed and is_plain(buffer) and buffer.nbytes <= _STATISTIC_BYTES


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _listed(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
