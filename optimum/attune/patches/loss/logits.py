"""Stands for a head's logits while the model's own `forward` scales, caps, shifts and scores them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

# Called as loss(logits, targets, ignore_index, divisor), with flat targets.
Loss = Callable[["Logits", Tensor, int, float | None], Tensor]


class Logits:
    """`scale * head(hidden)[..., columns] + bias`, perhaps through a tanh. Any other use computes it after all."""

    def __init__(self, head: nn.Module, hidden: Tensor, dtype: torch.dtype, loss: Loss, uses: set[str]) -> None:
        self.head, self.hidden, self.dtype = head, hidden, dtype
        self.columns: int = head.out_features  # type: ignore[assignment]
        self.scale = 1.0
        self.bias: Tensor | None = None
        self.cap: float | None = None  # the factor on the tanh
        self._loss = loss
        self._uses = uses  # "cross_entropy", "values" or both; shared by all that come from one call of the model
        self._origin: tuple[Any, tuple[Any, ...], dict[str, Any]] = head, (hidden,), {}
        self._values: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.columns))

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def values(self) -> Tensor:
        if self._values is None:
            self._uses.add("values")
            self._values = _computed(*self._origin)
        return self._values

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if not callable(getattr(Tensor, name)):
            return getattr(self.values(), name)
        return lambda *args, **kwargs: self._apply(name, getattr(Tensor, name), (self, *args), kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and type(args[0]) is Logits:
            return args[0]._apply(func.__name__, func, args, kwargs or {})
        return _computed(func, args, kwargs or {})

    def _apply(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._values is None and name == "cross_entropy" and (loss := self._scored(*args[1:], **kwargs)) is not None:
            self._uses.add(name)
            return loss
        if self._values is None and not kwargs and (changes := self._changes(name, args[1:])) is not None:
            result = Logits(self.head, self.hidden, self.dtype, self._loss, self._uses)
            result.columns, result.scale, result.bias, result.cap = self.columns, self.scale, self.bias, self.cap
            for field, value in changes.items():
                setattr(result, field, value)
            result._origin = function, args, kwargs
            return result
        return _computed(function, args, kwargs)

    def _changes(self, name: str, args: tuple[Any, ...]) -> dict[str, Any] | None:
        """What an operation does to the fields; None if they cannot express it."""
        other = args[0] if len(args) == 1 else None
        if name == "contiguous" or (name == "to" and isinstance(other, torch.device) and other == self.device):
            return {}
        if name == "float" or (name == "to" and other is torch.float32):
            return {"dtype": torch.float32}
        if name in ("view", "reshape") and len(args) > 1 and args[-1] == self.columns:
            return {"hidden": self.hidden.reshape(*args[:-1], self.hidden.shape[-1])}
        if name == "__getitem__":
            return self._selection(other if isinstance(other, tuple) else (other,))
        if name in ("__mul__", "__rmul__", "__truediv__") and type(other) in (int, float) and other > 0:  # type: ignore[operator]
            factor: Any = 1 / other if name == "__truediv__" else other  # type: ignore[operator]
            if self.cap is not None:
                return {"cap": self.cap * factor}
            return {"scale": self.scale * factor, "bias": None if self.bias is None else self.bias * factor}
        if self.cap is None and name == "tanh":
            return {"cap": 1.0}
        is_bias = isinstance(other, Tensor) and other.shape in ((self.columns,), (1, self.columns))
        if self.cap is None and self.bias is None and name == "__add__" and is_bias:
            return {"bias": other.flatten(), "dtype": torch.promote_types(self.dtype, other.dtype)}  # type: ignore[union-attr]
        return None

    def _selection(self, index: tuple[Any, ...]) -> dict[str, Any] | None:
        if any(it is None for it in index):
            return None
        axes = sum(it.ndim if isinstance(it, Tensor) and it.dtype == torch.bool else 1 for it in index)
        if axes < self.hidden.ndim and not any(it is ... for it in index):
            return {"hidden": self.hidden[index]}
        last = index[-1]
        if not isinstance(last, slice) or last.start is not None or last.step is not None or self.bias is not None:
            return None
        return {"hidden": self.hidden[(*index[:-1], slice(None))], "columns": len(range(self.columns)[last])}

    def _scored(self, target: Tensor, ignore_index: int = -100, reduction: str = "mean", **others: Any) -> Any:
        is_plain = all(it is None or (type(it) is float and it == 0.0) for it in others.values())
        if not is_plain or reduction == "none" or target.dtype != torch.int64 or target.shape != self.hidden.shape[:-1]:
            return None
        if target.ndim != 1:
            return None
        loss = self._loss(self, target, ignore_index, 1.0 if reduction == "sum" else None)
        return loss if torch.is_autocast_enabled(self.device.type) else loss.to(self.dtype)

    def factor(self) -> float:
        """What multiplies the head's result, ahead of a cap of the form `cap * tanh(x / cap)`."""
        factor = self.scale * (self.cap or 1.0)
        return 1.0 if math.isclose(factor, 1.0) else factor


def _computed(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(Logits, Logits.values, (args, kwargs))
    return function(*args, **kwargs)


def _operator(name: str) -> Callable[..., Any]:
    def operator(logits: Logits, *others: Any) -> Any:
        return logits._apply(name, getattr(Tensor, name), (logits, *others), {})

    return operator


for _name in "add radd sub rsub mul rmul truediv pow neg getitem setitem len".split():  # noqa: SIM905
    setattr(Logits, f"__{_name}__", _operator(f"__{_name}__"))
