"""Runs each module of experts that gives the numbers of `ops.experts` as that operation."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from .. import _compat
from .._pickles import stored_as
from ..backends.registry import requested_name
from ..ops._experts import experts
from ..ops._fusing import fusing_backend
from ..ops._glu import ACTIVATIONS
from .attention.recompute import request_for
from .calls import by_name, parameters_of
from .foreign import has_hooks
from .layers.activation import activation_of
from .layers.parts import is_library_module, may_replace
from .patcher import REPLACED, Patcher
from .probe import agree, noise, probe, stand_in
from .snapshot import remembered
from .state import STATE, Wrapper

_REPLACEABLE = (None, "eager", "auto", "grouped_mm", "batched_mm")
_TRIAL_WIDTH = 8


class _Plan(NamedTuple):
    up: str  # the parameter's name
    has_bias: bool
    is_transposed: bool
    activation: str | None  # None for a gate of the module's own, which runs as it is

    def tensors(self, module: Any) -> list[Any]:
        names = self.up, "down_proj"
        weights = [getattr(module, it).mT if self.is_transposed else getattr(module, it) for it in names]
        return weights + [getattr(module, f"{it}_bias") for it in names if self.has_bias]

    def run(self, module: Any, backend: str, inputs: Any, tensors: list[Any]) -> Tensor:
        gated = self.up == "gate_up_proj"
        activation = self.activation or (getattr(module, _compat.EXPERTS_GATE) if gated else module.act_fn)
        return experts(*inputs, *tensors, activation=activation, gated=gated, backend=backend)


def fuse_experts(patcher: Patcher) -> None:
    for module in (it for it in patcher.modules.values() if type(it).__name__.endswith("Experts")):
        plan = _plan_or_reason(module) if patcher.can_wrap(module) else REPLACED
        if patcher.options(module).fuse_layers is False:
            plan = "fuse_layers is off"
        if not isinstance(plan, str):
            patcher.wrap(module, experts_forward)
        detail = plan if isinstance(plan, str) else "run as grouped products where a backend has them"
        patcher.report("experts", module, not isinstance(plan, str), detail)


@stored_as("experts")
def experts_forward(forward: Wrapper, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return forward(module, *args, **kwargs)
    state = vars(module)[STATE]
    is_adapted = "parametrizations" in module._modules
    plan = _plan_or_reason(_unadapted(module)) if is_adapted else remembered(module, _plan_or_reason)
    given = by_name(module, args, kwargs) or {}
    inputs = [given.get(name) for name in parameters_of(module)]
    if not isinstance(plan, str) and len(given) == 3 and all(isinstance(it, Tensor) and it.ndim == 2 for it in inputs):
        request = request_for(module, None) if module.training or torch.is_grad_enabled() else None
        name = state.options.backend or (requested_name() if request is None else request.backend)
        tensors, x = plan.tensors(module), inputs[0]
        is_whole = tensors[0].ndim == 3 and tensors[0].is_floating_point() and tensors[0].element_size() > 1
        if is_whole and (backend := fusing_backend("experts", name, x, tensors[0])):  # type: ignore[arg-type]
            state.counters.took("experts")
            return plan.run(module, backend, inputs, tensors)
        plan = f"no backend has grouped products for these weights on {x.device.type}"  # type: ignore[union-attr]
    state.counters.missed("experts", plan if isinstance(plan, str) else "it is called in another way")
    return forward(module, *args, **kwargs)


def _unadapted(module: Any) -> Any:
    """PEFT adapts the weights for one call at a time, and gives the module a new class for each."""
    plain: Any = object.__new__(parametrize.type_before_parametrizations(module))
    children = dict(module._modules)
    originals = {name: it.original for name, it in children.pop("parametrizations").items()}
    vars(plain).update(vars(module), _modules=children, _parameters=module._parameters | originals)
    return plain


def _plan_or_reason(module: Any) -> _Plan | str:
    chosen = getattr(getattr(module, "config", None), _compat.EXPERTS_IMPLEMENTATION, None)
    if chosen not in _REPLACEABLE:
        return f"was loaded with experts_implementation={chosen!r}, which is kept"
    if getattr(module, _compat.EXPERT_PARALLEL, False):
        return "its experts are spread over several ranks"
    act = module._modules.get("act_fn")
    is_bare = act is not None and not has_hooks(act) and may_replace(act)
    plan = _recognised(module, activation_of(act) if is_bare else None) if is_library_module(module) else None
    return plan or "it does not give the numbers of the fused operation"


@probe
def _recognised(module: Any, activation: str | None) -> _Plan | None:
    gated = hasattr(module, "gate_up_proj")
    up, count, width = "gate_up_proj" if gated else "up_proj", module.num_experts, _TRIAL_WIDTH
    plan = _Plan(up, hasattr(module, "down_proj_bias"), getattr(module, "is_transposed", False), None)
    shapes = {up: (width * (1 + gated), width), "down_proj": (width, width)}
    shapes |= {f"{name}_bias": shape[:1] for name, shape in shapes.items()}  # type: ignore[misc]
    shapes = {name: (count, *(it[::-1] if plan.is_transposed else it)) for name, it in shapes.items()}  # type: ignore[misc]
    twin = stand_in(module, shapes=shapes)
    if activation is not None:
        twin._modules["act_fn"] = ACTIVATIONS[activation]
    if "config" in vars(twin):  # The class's own loop is the definition.
        twin.config = copy.copy(twin.config)
        vars(twin.config)[_compat.EXPERTS_IMPLEMENTATION] = "eager"
    chosen = torch.tensor([[0, count - 1], [count // 2, 0], [count - 1, count // 2]])

    def stock(x: Tensor, shares: Tensor) -> Tensor:
        return twin.forward(x, chosen, shares)

    for guess in (plan._replace(activation=activation), plan):

        def ours(x: Tensor, shares: Tensor, guess: _Plan = guess) -> Tensor:
            return guess.run(twin, "reference", (x, chosen, shares), guess.tensors(twin))

        if agree(stock, ours, twin, noise(3, width), noise(3, 2, seed=1)):
            return guess
    return None
