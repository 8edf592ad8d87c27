"""Takes constant buffers out of the broadcast that DistributedDataParallel writes into buffers before each forward."""

from torch import nn

from ..report import Entry
from .plan import Decision, plan
from .table import BufferTable, install, uninstall

__all__ = ["repair_constants", "restore_constants"]


def repair_constants(model: nn.Module) -> list[Entry]:
    """Repair every buffer of `model` that is shown to be constant, and return one entry for each buffer.

    A second call changes nothing. A call that fails leaves the model as it was.
    """
    decisions = plan(model)
    wanted = {
        module: {d.name: d.scalar for d in decisions if d.owner is module and d.objection is None}
        for module in dict.fromkeys(d.owner for d in decisions)
    }
    before = {module: _constants_of(module) for module in wanted}
    try:
        for module, constants in wanted.items():
            _set_constants(module, constants)
    except BaseException:
        for module, constants in before.items():
            _set_constants(module, constants)
        raise
    return [_entry(decision) for decision in decisions]


def restore_constants(model: nn.Module) -> None:
    """Make every repaired constant an ordinary buffer again, with the value, dtype and device it has now."""
    for module in model.modules():
        uninstall(module)


def _constants_of(module: nn.Module) -> dict:
    return dict(module._buffers.constants) if isinstance(module._buffers, BufferTable) else {}


def _set_constants(module: nn.Module, constants: dict) -> None:
    if constants:
        install(module, constants)
    elif _constants_of(module):
        uninstall(module)


def _entry(decision: Decision) -> Entry:
    if decision.objection is not None:
        return Entry("constant", decision.path, False, f"left as a buffer: {decision.objection}")
    is_float = isinstance(vars(decision.owner).get(decision.name), float)
    form = "now a Python float" if is_float else "still a tensor"
    return Entry("constant", decision.path, True, f"out of DDP's broadcast, {form}")
