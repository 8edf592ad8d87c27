"""Decides, buffer by buffer, which are constants. It changes nothing and does not run the model."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from .flow import Flow, Lost, NotConstant
from .mentions import assigns, check_without_source, mentions, wholesale_writers, written_by_callers
from .scalars import ScalarUse, scalar_use
from .source import ModelCode
from .table import BufferTable

_ROTARY_UPDATES = "transformers.modeling_rope_utils"


@dataclass(frozen=True)
class Decision:
    path: str
    owner: nn.Module
    name: str
    objection: str | None = None  # why the buffer stays as it is
    scalar: ScalarUse | None = None  # set where a Python float may stand in


def plan(model: nn.Module) -> list[Decision]:
    buffers = [
        Decision(f"{path}.{name}" if path else name, module, name)
        for path, module in model.named_modules()
        for name, tensor in module._buffers.items()
        if tensor is not None
    ]
    if not buffers:
        return []
    code = ModelCode(model)
    by_loop = written_by_callers()
    by_walker = {module: scope.where() for scope in wholesale_writers(code) for module in scope.module.modules()}
    decisions = []
    for buffer in buffers:
        try:
            if buffer.name in by_loop:
                raise NotConstant(f"it may be written by the loop at {by_loop[buffer.name]}")
            if buffer.owner in by_walker:
                raise NotConstant(f"the function at {by_walker[buffer.owner]} walks over buffers and may write it")
            _check_holder(buffer.owner, buffer.name)
            decisions.append(replace(buffer, scalar=_check_code(code, buffer.owner, buffer.name)))
        except NotConstant as objection:
            decisions.append(replace(buffer, objection=str(objection)))
    return list(_check_sharing(model, decisions))


def _check_holder(owner: nn.Module, name: str) -> None:
    table = owner._buffers
    if isinstance(owner, torch.jit.ScriptModule) or not isinstance(table, dict):
        raise NotConstant("its module is compiled with TorchScript")
    if isinstance(table, BufferTable) and name in table.written:
        raise NotConstant("it changed during training")
    tensor = table[name]
    if tensor is None or type(tensor) is not Tensor or tensor.layout != torch.strided:
        raise NotConstant("it is not a plain dense tensor")
    if tensor.requires_grad:
        raise NotConstant("it requires a gradient")


def _check_code(code: ModelCode, owner: nn.Module, name: str) -> ScalarUse | None:
    flow = Flow(code)
    running, is_initialised_later = [], False
    for site in mentions(code, owner, name):
        if site.scope.function.__globals__.get("__name__") == _ROTARY_UPDATES and _learns_on_fixed_frequencies(owner):
            continue
        if code.is_set_up(site.scope):
            is_initialised_later |= site.scope.name != "__init__"
            continue
        running.append(site)
        if site.node is None:
            check_without_source(site.scope)
            flow.may_be_saved = True
        elif assigns(site.node):
            raise NotConstant(f"it may be replaced at {site.scope.where(site.node)}")
        else:
            # A computed name most often fetches a submodule, so only a write through it counts.
            with contextlib.suppress(*(Lost,) * site.is_computed):
                flow.follow(site.scope, site.node)
    if not running:
        raise NotConstant("the model's own code never reads it")
    # Counters and running biases look like this, and are updated from outside the model.
    if not flow.may_be_saved and name not in owner._non_persistent_buffers_set:
        raise NotConstant("it is saved state that the backward pass does not need")
    if any(site.node is None for site in running) or getattr(owner._buffers[name], "ndim", None) != 0:
        return None
    use = scalar_use(running)
    # An initialiser would fail on a plain float.
    return None if use is None or (is_initialised_later and not use.cast) else use


def _learns_on_fixed_frequencies(rotary: nn.Module) -> bool:
    """Only two kinds of rotary embedding run transformers' updates, and only one that learns has its table saved."""
    kind = vars(rotary).get("rope_type")
    return isinstance(kind, str) and "dynamic" not in kind and kind != "longrope" and bool(rotary._parameters)


def _check_sharing(model: nn.Module, decisions: list[Decision]) -> Iterator[Decision]:
    """Memory is constant only if it is constant under each of its names."""
    others = {_memory(d.owner._buffers[d.name]): d.path for d in decisions if d.objection is not None}
    for path, module in model.named_modules():
        attributes = {name: value for name, value in vars(module).items() if name not in ("_buffers", "_parameters")}
        for name, value in (attributes | module._parameters).items():
            values = value.values() if type(value) is dict else value if type(value) in (list, tuple) else (value,)
            others.update({_memory(v): f"{path}.{name}".lstrip(".") for v in values if isinstance(v, Tensor)})
    for decision in decisions:
        other = others.get(_memory(decision.owner._buffers[decision.name]))
        if decision.objection is None and other is not None:
            decision = replace(decision, objection=f"it shares memory with {other}", scalar=None)
        yield decision


def _memory(tensor: Tensor | None) -> int:
    if tensor is not None and type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
        return tensor.untyped_storage()._cdata
    return id(tensor)
