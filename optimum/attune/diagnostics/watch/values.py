"""A forward's arguments as JSON and tensors, and the tensors among its outputs."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...backends import devices


class Unsaveable(Exception):
    """Only a pickle could hold the value."""


class _Batch(dict):
    """Stands for a mapping whose items are attributes too, such as a tokenizer's."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def is_plain(tensor: Tensor) -> bool:
    return devices.is_plain(tensor) and tensor.layout == torch.strided and not tensor.is_nested


def encode(value: Any, tensors: dict[str, Tensor], prefix: str) -> Any:
    """Return `value` as JSON, and put a copy of each of its tensors in `tensors`."""
    seen: dict[int, str] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, np.generic):
            item = item.item()
        if item is None or isinstance(item, (bool, int, float, str)):
            return item
        if isinstance(item, Tensor) and is_plain(item):
            if id(item) not in seen:
                seen[id(item)] = f"{prefix}.{len(seen)}"
                tensors[seen[id(item)]] = item.detach().clone()
            return {"tensor": seen[id(item)], "requires_grad": item.requires_grad, "device": item.device.type}
        if isinstance(item, Mapping):
            return {"dict" if type(item) is dict else "batch": [[visit(key), visit(x)] for key, x in item.items()]}
        if names := _field_names(item):
            return {"record": [[name, visit(getattr(item, name))] for name in names]}
        if isinstance(item, (list, tuple)):
            return {"list" if isinstance(item, list) else "tuple": [visit(x) for x in item]}
        raise Unsaveable("a sparse or nested tensor" if type(item) is Tensor else f"a {type(item).__name__}")

    return visit(value)


def decode(tree: Any, tensors: dict[str, Tensor], device: torch.device) -> Any:
    """Fresh tensors each time, since a model may write to its inputs."""
    made: dict[str, Tensor] = {}
    # An input that was kept on the host beside others on a device, such as a list of lengths, stays there.
    is_mixed = len(_device_types(tree)) > 1

    def visit(item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        if key := item.get("tensor"):
            if key not in made:
                tensor = tensors[key].to("cpu" if is_mixed and item["device"] == "cpu" else device)
                made[key] = tensor.detach().requires_grad_(item["requires_grad"]).clone()
            return made[key]
        ((kind, parts),) = item.items()
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(map(visit, parts))
        fields = {visit(name): visit(x) for name, x in parts}
        if kind == "record":
            return collections.namedtuple("Record", list(fields), rename=True)(*fields.values())
        return _Batch(fields) if kind == "batch" else fields

    return visit(tree)


def replace_outputs(output: Any, replace: Callable[[str, Tensor], Tensor], path: str = "output") -> Any:
    """Give `replace` the path of each tensor in `output`. Containers other than tuples are changed in place."""
    if isinstance(output, Tensor):
        return replace(path, output)
    if isinstance(output, tuple):
        items = [replace_outputs(x, replace, f"{path}[{index}]") for index, x in enumerate(output)]
        if all(new is old for new, old in zip(items, output, strict=True)):
            return output
        return type(output)(*items) if hasattr(output, "_fields") else type(output)(items)
    if isinstance(output, (dict, list, collections.UserDict)):
        for key, old in list(enumerate(output) if isinstance(output, list) else output.items()):
            if (new := replace_outputs(old, replace, f"{path}[{key!r}]")) is not old:
                output[key] = new
    else:
        for name in _field_names(output):
            old = getattr(output, name)
            if (new := replace_outputs(old, replace, f"{path}.{name}")) is not old:
                object.__setattr__(output, name, new)
    return output


def _field_names(value: Any) -> list[str]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [field.name for field in dataclasses.fields(value)]
    return list(getattr(value, "_fields", ())) if isinstance(value, tuple) else []


def _device_types(tree: Any) -> set[str]:
    if isinstance(tree, dict):
        return {tree["device"]} if "tensor" in tree else _device_types(list(tree.values()))
    return set().union(*map(_device_types, tree)) if isinstance(tree, list) else set()
