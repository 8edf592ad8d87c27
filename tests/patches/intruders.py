"""Ways in which other code changes a model without touching the instance."""

import functools

import torch
from torch.overrides import TorchFunctionMode


def wrap(monkeypatch, owner, name, change):
    """Pass the results of `owner.name` through `change`, under the name of the original."""
    original = getattr(owner, name)
    wrapper = functools.wraps(original)(lambda *args, **kwargs: change(original(*args, **kwargs)))
    monkeypatch.setattr(owner, name, wrapper)


class SquashedLinears(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.tanh() if func is torch.nn.functional.linear else result
