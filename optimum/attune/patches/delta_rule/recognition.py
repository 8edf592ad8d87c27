"""Tries a layer against `run_layer` on small float32 inputs, with and without a cache."""

import inspect
import itertools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from ...ops._gated_norm import GATES, gated_norm
from ..foreign import has_hooks, is_stock_class, namespace_of
from ..layers.parts import is_library_module
from ..probe import agree, noise, probe, stand_in
from .layer import Backends, Plan, run_layer
from .projections import PROJECTIONS
from .sequences import Sequences

_PLAIN = Backends("reference", fuses=False)
# The scales of the input and of the convolution. An epsilon shows in small values, and a clamp in large ones.
_SCALES = ((0.5, 1.0), (0.5, 1e-3), (4.0, 100.0))
_TOLERANCE = 2e-4  # transformers' chunks subtract sums of gates.


def is_candidate(module: nn.Module) -> bool:
    return _projections_of(module) is not None


def _projections_of(module: nn.Module) -> str | None:
    children = module._modules
    if "conv1d" not in children:
        return None
    return next((name for name, it in PROJECTIONS.items() if {*it.inputs, it.norm, it.out} <= children.keys()), None)


def plan_or_reason(layer: Any) -> Plan | str:
    if not is_library_module(layer) or not is_stock_class(type(layer)):
        return "its class, or a function in its file, is not transformers' own"
    convolution, name = layer.conv1d, _projections_of(layer)
    if getattr(getattr(convolution, "_hf_hook", None), "offload", False):
        return "its weights are offloaded"
    is_plain = name is not None and getattr(convolution, "bias", True) is None
    if not is_plain or (plan := _recognised(layer, name, getattr(layer, "conv_kernel_size", None))) is None:
        return "it does not give the numbers of the gated delta rule"
    norm = layer._modules[PROJECTIONS[plan.projections].norm]
    found = _recognised_norm(norm, layer.head_v_dim) if is_library_module(norm) and not has_hooks(norm) else None
    return plan if found is None else plan._replace(eps=found[0], activation=found[1])


class _Norm(nn.Module):
    """Stands for the norm, and hides no scale."""

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * (2 + gate.roll(1, dims=-1).tanh())


@probe
def _recognised(layer: Any, projections: str, size: int) -> Plan | None:
    channels = 2 * layer.num_k_heads * layer.head_k_dim + layer.num_v_heads * layer.head_v_dim
    convolution = nn.Conv1d(channels, channels, size, groups=channels, padding=size - 1, bias=False, device="cpu")
    convolution.float().requires_grad_(False)
    shapes = dict.fromkeys(("A_log", "dt_bias"), (layer.num_v_heads,))  # FSDP1 may have flattened them.
    twin = stand_in(layer, {"conv1d": convolution, PROJECTIONS[projections].norm: _Norm()}, shapes)
    twin.layer_idx, twin.A_log = 0, twin.A_log.detach() / 2 - 1
    stock = _in_plain_torch(type(layer))

    def is_right(plan: Plan) -> bool:
        def ours(twin: Any, x: Tensor, cache: Any, real: Tensor | None) -> Tensor:
            return run_layer(twin, plan, _PLAIN, x, cache, Sequences(real))

        for scale, weights in _SCALES:
            convolution.weight.copy_(noise(channels, 1, size) * weights)
            x = noise(2, 6, layer.hidden_size) * scale
            pairs = zip(_results(ours, twin, x), _results(stock, twin, x), strict=True)
            if not all(it.shape == wanted.shape and _is_close(it, wanted) for it, wanted in pairs):
                return False
        return True

    return next(filter(is_right, (Plan(projections, largest_beta) for largest_beta in (1.0, 2.0))), None)


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).double().norm() <= _TOLERANCE * expected.double().norm())


def _results(forward: Callable[..., Tensor], twin: Any, x: Tensor) -> list[Tensor]:
    """A padded batch with its gradient; then a prompt, its continuation and one token, with all that is cached."""
    leaf, real = x.clone().requires_grad_(), torch.arange(x.shape[1]) >= torch.tensor([[0], [2]])
    out = forward(twin, leaf, None, real)
    results = [out.detach(), *torch.autograd.grad(out, leaf, noise(*out.shape, seed=1))]
    cache = Cache(layers=[LinearAttentionLayer()])
    with torch.no_grad():
        results += [forward(twin, piece, cache, None) for piece in x.split([3, 2, 1], dim=1)]
    held = (it.values() if isinstance(it, dict) else [it] for it in vars(cache.layers[0]).values())
    return results + [it for it in itertools.chain(*held) if isinstance(it, Tensor)]


def _in_plain_torch(kind: Any) -> Callable[..., Tensor]:
    """Its `forward`, without the decorators that hand its functions to a GPU library where one is installed."""
    namespace = dict(namespace_of(kind))

    def bare(function: Any) -> Any:
        inner = inspect.unwrap(_function_in(function)) if isinstance(function, (FunctionType, nn.Module)) else None
        if type(inner) is not FunctionType or inner.__globals__.get("__name__") != namespace["__name__"]:
            return function
        copy = FunctionType(inner.__code__, namespace, inner.__name__, inner.__defaults__, inner.__closure__)
        copy.__kwdefaults__ = inner.__kwdefaults__
        return copy

    namespace |= {name: bare(it) for name, it in namespace.items()}
    return bare(kind.forward)


def _function_in(function: Any) -> Any:
    """The `kernels` package turns a function into a module that calls it."""
    if not isinstance(function, nn.Module):
        return function
    held = inspect.getclosurevars(type(function).forward).nonlocals.values()
    return next((it for it in held if isinstance(it, FunctionType)), function)


@probe
def _recognised_norm(norm: Any, width: int) -> tuple[float, str] | None:
    twin = stand_in(norm, shapes={"weight": (width,)})
    for eps, activation in itertools.product([it for it in vars(norm).values() if type(it) is float], GATES):

        def ours(x: Tensor, gate: Tensor, eps: float = eps, activation: str = activation) -> Tensor:
            return gated_norm(x, gate, twin.weight, eps=eps, activation=activation, backend="reference")

        if agree(twin.forward, ours, twin, noise(3, width), noise(3, width, seed=1)):
            return eps, activation
    return None
