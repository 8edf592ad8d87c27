"""Tries a module on small float32 inputs and stand-in weights, so that sharded and meta models can be tried too."""

import functools
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from .. import _compat
from ..backends import devices
from .foreign import namespace_of
from .methods import is_ours
from .state import STATE

_Result = TypeVar("_Result")
TOLERANCE = 2e-5
# Scales, and whether the module trains. An epsilon shows in small inputs, and a clamp in large ones.
_CONDITIONS = ((1.0, True), (1e-3, False), (1e3, True), (1e3, False))
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_NO_SETTING = _BOOKKEEPING | devices.IDLE_ATTRIBUTES | {STATE, "layer_idx", "training"}
_CONTAINERS = (list, dict, set)
_MOST_RESULTS = 4096
_results: dict[Hashable, Any] = {}


def probe(trial: Callable[..., _Result]) -> Callable[..., _Result | None]:
    """Runs `trial(module, *case)` once for each class, setting and case. One that raises gives None."""

    @functools.wraps(trial)
    def once(module: nn.Module, *case: Hashable) -> _Result | None:
        key = trial, _code(type(module)), _setting(module), case
        if key not in _results:
            if len(_results) >= _MOST_RESULTS:
                _results.clear()
            # A new thread has none of the caller's modes: no autocast, default device, checkpoint or counter.
            with ThreadPoolExecutor(1) as thread:
                _results[key] = thread.submit(_tried, trial, module, case).result()
        return _results[key]

    return once


def _tried(trial: Callable[..., _Result], module: nn.Module, case: tuple[Hashable, ...]) -> _Result | None:
    with torch.random.fork_rng(devices=[]):
        try:
            return trial(module, *case)
        except Exception:  # It is another kind of module than the trial took it for.
            return None


def _code(kind: type) -> Hashable:
    places = (*map(vars, kind.__mro__[: kind.__mro__.index(nn.Module)]), namespace_of(kind), vars(nn.functional))
    return kind, *(it for place in places for it in place.values() if isinstance(it, (FunctionType, nn.Module)))


def _setting(module: nn.Module) -> Hashable:
    """Children are replaced in a trial, so only their names, widths and dropout rates count."""
    fields = {name: _described(it) for name, it in vars(module).items() if name not in _NO_SETTING}
    tensors = [(name, it is None or it.shape) for name, it in (*module._parameters.items(), *module._buffers.items())]
    children = [(name, it is None, widths(it), _rate(it)) for name, it in module._modules.items()]
    return repr(fields), *tensors, *children


def _rate(module: Any) -> float | None:
    return module.p if isinstance(module, nn.Dropout) else None


def _described(value: Any) -> object:
    if isinstance(value, PreTrainedConfig):
        return vars(value)
    if isinstance(value, Tensor):
        return value.shape
    return None if is_ours(value) else value


def widths(projection: Any) -> tuple[int, int] | None:
    """A linear layer's input and output width, whatever wraps or quantises it."""
    found = getattr(projection, "in_features", None), getattr(projection, "out_features", None)
    return None if None in found else found  # type: ignore[return-value]


def noise(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


class Stub(nn.Module):
    """Stands for a child: a cheap function of each token that differs for each `seed`, and has no symmetry."""

    def __init__(self, seed: int, widths: tuple[int, int] | None = None, p: float | None = None) -> None:
        super().__init__()
        self.seed, self.widths = seed, widths
        if p is not None:  # BERT's attention reads its rate from a Dropout.
            self.p = p

    def forward(self, x: Tensor) -> Tensor:
        width_in, width_out = self.widths or (x.shape[-1], x.shape[-1])
        if x.shape[-1] != width_in:
            raise ValueError(f"expected {width_in} channels, got {x.shape[-1]}")
        sources = (torch.arange(width_out) + self.seed + 1) % width_in
        scales, shifts = (
            noise(width_in, seed=self.seed).to(x.dtype),
            noise(width_out, seed=self.seed + 1000).to(x.dtype) / 8,
        )
        return (x * scales).index_select(-1, sources) + shifts


class _Opaque:
    """A layer's index can be handed on and not used, so that one trial holds for all layers."""

    def __eq__(self, *other: object) -> bool:
        raise TypeError("the result depends on the layer's index")

    __bool__ = __eq__


def stand_in(module: nn.Module, children: dict[str, Any] | None = None, shapes: dict[str, Any] | None = None) -> Any:
    """The module without hooks or patches, with a `Stub` for each other child, and random weights of any `shapes`."""
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    fields = {name: it for name, it in vars(module).items() if name not in _BOOKKEEPING and not is_ours(it)}
    for name in ("forward", _compat.HOOKED_FORWARD, _compat.COMPILED_CALL, "gradient_checkpointing", STATE):
        fields.pop(name, None)
    fields |= {name: it.copy() for name, it in fields.items() if type(it) in _CONTAINERS}  # A trial may edit them.
    vars(twin).update(fields, **({"layer_idx": _Opaque()} if "layer_idx" in fields else {}))
    tensors = {**module._parameters, **module._buffers, **{n: it for n, it in fields.items() if isinstance(it, Tensor)}}
    for seed, (name, tensor) in enumerate(tensors.items()):
        shape = None if tensor is None else (shapes or {}).get(name, tensor.shape)
        vars(twin)[name] = None if shape is None else noise(*shape, seed=100 + seed).requires_grad_()
    stubs = {
        name: None if child is None else Stub(seed, widths(child), _rate(child))
        for seed, (name, child) in enumerate(module._modules.items())
    }
    twin._modules.update(stubs | (children or {}))
    return twin


def agree(stock: Callable[..., Tensor], ours: Callable[..., Tensor], twin: nn.Module, *inputs: Tensor) -> bool:
    """Whether two functions of `twin` give the same results and gradients at each scale, and leave it as it is."""
    before = fields_of(twin)
    weights = [it for it in vars(twin).values() if isinstance(it, Tensor)]
    for scale, twin.training in _CONDITIONS:
        leaves = [(x * scale).requires_grad_() for x in inputs]
        expected, found = (_with_gradients(it, leaves, weights) for it in (stock, ours))
        if not all(map(_is_close, found, expected)):
            return False
    return is_unchanged(twin, before)


def fields_of(twin: nn.Module) -> dict[str, tuple[Any, ...]]:
    """Each attribute, followed by what it holds."""
    fields = {name: it for name, it in vars(twin).items() if name != "training" and name not in devices.IDLE_ATTRIBUTES}
    return {name: (it, *_contents(it)) for name, it in fields.items()}


def _contents(value: Any) -> Iterable[Any]:
    return (*value, *value.values()) if type(value) is dict else value if type(value) in _CONTAINERS else ()


def is_unchanged(twin: nn.Module, before: dict[str, tuple[Any, ...]]) -> bool:
    """`before` is from `fields_of`."""
    first, second = ({name: list(map(id, it)) for name, it in fields.items()} for fields in (before, fields_of(twin)))
    return first == second


def _with_gradients(function: Callable[..., Tensor], inputs: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    torch.default_generator.manual_seed(0)  # for dropout
    out = function(*inputs)
    gradients = torch.autograd.grad(out, (*inputs, *weights), noise(*out.shape), materialize_grads=True)
    return [out.detach(), *gradients]


def _is_close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return False
    return bool((found - expected).norm() <= TOLERANCE * expected.norm())
