"""Finds the base models of verified families, and wraps them and their heads."""

import inspect
from contextlib import ExitStack

from torch import nn
from transformers import PreTrainedModel

from ..binding import assign
from ..report import Entry
from ..wrapping import can_wrap, unwrap, wrap
from . import families
from .forward import base_forward
from .heads import head_forward
from .setting import SETTING, Setting
from .watchers import is_untouched

_REPLACED = "its forward is already replaced"
_WRAPPERS = ("peft.", "torch.nn.parallel.", "torch.distributed.", "torch._dynamo.")


def switch_padding(model: nn.Module, wanted: bool | None, rollback: ExitStack) -> list[Entry]:
    """`wanted=None` keeps an earlier choice, or else skips padding wherever that pays."""
    modules = dict(model.named_modules())
    entries = []
    for path, module in modules.items():
        if families.is_verified(module):
            skips, detail = _switch(module, _owner(modules, path), wanted, rollback)
            entries.append(Entry("padding", path, skips, f"{type(module).__name__}: {detail}"))
    if entries or not wanted:
        return entries
    return [Entry("padding", "", False, f"{type(model).__name__}: not of a family that is verified to skip padding")]


def restore_padding(model: nn.Module) -> None:
    for module in model.modules():
        if vars(module).pop(SETTING, None) is not None:
            unwrap(module, base_forward)
            unwrap(module, head_forward)


def _switch(base: nn.Module, head: nn.Module | None, wanted: bool | None, rollback: ExitStack) -> tuple[bool, str]:
    earlier = vars(base).get(SETTING)
    if reason := families.objection(base.config) or (None if earlier or _is_stock(base) else _REPLACED):
        return False, reason
    if wanted is None and earlier is not None:
        wanted = earlier.wanted
    alone, reason = head is None, None
    if head is not None:
        name, reading = type(head).__name__, families.reading_of(head)
        if reading is not None and base in head.children() and (SETTING in vars(head) or _is_stock(head)):
            wrap(head, head_forward, rollback)
            assign(head, SETTING, Setting(_parameters(head), reading=reading), rollback)
        elif families.reads_all_positions(head):
            reason = f"{name} reads padded positions"
        elif wanted:
            alone = True
        else:
            reason = f"{name} may read padded positions; pass skip_padding=True if it does not"
    elif earlier is not None and not earlier.alone:
        alone = bool(wanted)  # Patched on its own this time, it may still have its head.
    wrap(base, base_forward, rollback)
    assign(base, SETTING, Setting(_parameters(base), wanted, alone), rollback)
    if wanted is False:
        reason = "skip_padding is off"
    return reason is None, reason or "runs its layers on real tokens only"


def _is_stock(module: nn.Module) -> bool:
    return can_wrap(module) and is_untouched(type(module).forward)


def _owner(modules: dict[str, nn.Module], path: str) -> nn.Module | None:
    """The nearest transformers model around a module, or else the nearest module that may be a head."""
    around = []
    while path:
        path = path.rpartition(".")[0]
        around.append(modules[path])
    models = [module for module in around if isinstance(module, PreTrainedModel)]
    others = [module for module in around if not type(module).__module__.startswith(_WRAPPERS)]
    return next(iter(models or others), None)


def _parameters(module: nn.Module) -> tuple[str, ...]:
    parameters = inspect.signature(type(module).forward).parameters.values()
    return tuple(parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD)[1:]
