"""Keeps constant buffers out of the broadcast that DistributedDataParallel writes into them before each forward pass.

Up to torch 2.11 that write makes the backward pass of an earlier forward fail. A buffer counts as constant for as long
as it holds the same bits on every rank.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from .. import _compat
from .._pickles import stored_as
from ..backends import devices
from ..patches import methods
from ..patches.constants import keep_as_tensor
from ..patches.patcher import Patcher
from ..patches.state import STATE, Options, State, Wrapper, state_of
from ..runtime.stats import Counters

_COVERS = "constants"  # the setting of a module whose buffers, and its descendants', are looked after
_PROMPT_CHECKS = 2  # State is written from the first step on, so the first answers are waited for.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_guards: "weakref.WeakKeyDictionary[nn.Module, _Guard]" = weakref.WeakKeyDictionary()


def spare_constants(patcher: Patcher) -> None:
    """DDP may wrap the model at any time, so the outermost modules look for it when they are called."""
    for module in _entrances(patcher, patcher.root):
        patcher.state(module).settings[_COVERS] = True
        patcher.prepare(module, _look_for_ddp)
    for module in patcher.each(PreTrainedModel):  # A trainer may call one of these, and nothing around it.
        if _COVERS not in patcher.settings(module) and patcher.can_wrap(module) and any(_candidates(module)):
            patcher.state(module).settings[_COVERS] = True
            patcher.prepare(module, _look_for_ddp)
    for module in patcher.modules.values():
        if any(_COVERS in patcher.settings(it) for it in (module, *patcher.ancestors(module))):
            for name in _own_candidates(module):
                patcher.report("constant", module, True, "out of DDP's broadcast while it stays unchanged", name)


def constants_of(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that leave the broadcast unless they are written, by their names in `model`."""
    covered = [it for it in model.modules() if (state := state_of(it)) is not None and _COVERS in state.settings]
    found = {id(tensor) for module in covered for tensor in _candidates(module, tensors=True)}
    return {name: tensor for name, tensor in model.named_buffers() if id(tensor) in found}


def _entrances(patcher: Patcher, module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, torch.jit.ScriptModule) or not any(_candidates(module)):
        return
    is_wrapper = isinstance(module, DistributedDataParallel) or _compat.is_compiled_wrapper(module)
    if type(module).forward is not nn.Module.forward and patcher.can_wrap(module) and not is_wrapper:
        yield module
    else:
        for child in module.children():
            yield from _entrances(patcher, child)


def _candidates(module: nn.Module, tensors: bool = False) -> Iterator[Any]:
    return (it._buffers[name] if tensors else name for it in module.modules() for name in _own_candidates(it))


def _own_candidates(module: nn.Module) -> list[str]:
    if getattr(module, "track_running_stats", False):
        return []
    return [
        name
        for name, it in module._buffers.items()
        if type(it) is Tensor and it.layout == torch.strided and not it.requires_grad and it.element_size() in _INTEGERS
    ]


@stored_as("look for ddp")
def _look_for_ddp(module: nn.Module) -> None:
    _guard_active_ddp()


@torch.compiler.assume_constant_result
def _guard_active_ddp() -> bool:
    """torch.compile runs this once, as it traces."""
    if (ddp := _compat.active_ddp()) is not None and ddp not in _guards:
        _guards[ddp] = _Guard(ddp)
        state = state_of(ddp) or vars(ddp).setdefault(STATE, State(Options(), Counters()))
        state.wrappers[_compat.DDP_WILL_BROADCAST] = (_before_broadcast,)
        methods.install(ddp, _compat.DDP_WILL_BROADCAST)
    return True


@stored_as("before ddp's broadcast")
@torch.compiler.disable
def _before_broadcast(will_broadcast: Wrapper, ddp: nn.Module) -> bool:
    if ddp.require_forward_param_sync and ddp in _guards:
        _guards[ddp].check(ddp)
    return will_broadcast(ddp)


class _Guard:
    """One DDP's constants, each with a copy made once. Comparing bits also notices a write through `.data`.

    The ranks reduce one flag for each, so they decide alike even when only one of them writes.
    """

    def __init__(self, ddp: Any) -> None:
        found = constants_of(ddp.module) if _compat.ddp_broadcasts(ddp) else {}
        with torch.inference_mode(False):
            self.copies = {
                name: _bits(it).clone() for name, it in found.items() if name not in ddp.parameters_to_ignore
            }
        self.checks = 0
        self.pending: tuple[list[str], Any] | None = None
        ddp.parameters_to_ignore.update(self.copies)
        _compat.ddp_relist_buffers(ddp)

    def check(self, ddp: Any) -> None:
        self._settle(ddp)
        if not self.copies:
            return
        flags = next(iter(self.copies.values())).new_ones(len(self.copies), dtype=torch.uint8)
        for flag, (name, copy) in zip(flags, self.copies.items(), strict=True):
            if (now := _comparable(ddp.module, name, copy)) is not None and now.device == flags.device:
                torch.any(now != copy, out=flag.view(torch.bool))
        dist.all_reduce(flags, dist.ReduceOp.MAX, ddp.process_group)
        self.pending = list(self.copies), devices.read_later(flags)
        self.checks += 1
        # On an accelerator a later answer is taken one step on, when it has long arrived.
        if self.checks <= _PROMPT_CHECKS or devices.reads_are_free(flags):
            self._settle(ddp)

    def _settle(self, ddp: Any) -> None:
        if self.pending is not None:
            (names, read), self.pending = self.pending, None
            if written := [name for name, flag in zip(names, read(), strict=True) if flag]:
                for name in written:
                    del self.copies[name]
                    path, _, attribute = name.rpartition(".")
                    keep_as_tensor(ddp.module.get_submodule(path), attribute)
                ddp.parameters_to_ignore.difference_update(written)
                _compat.ddp_relist_buffers(ddp)


def _comparable(model: nn.Module, name: str, copy: Tensor) -> Tensor | None:
    path, _, attribute = name.rpartition(".")
    now = model.get_submodule(path)._buffers.get(attribute)
    is_alike = now is not None and (now.device, now.shape, now.itemsize) == (copy.device, copy.shape, copy.itemsize)
    return _bits(now) if is_alike else None  # type: ignore[arg-type]


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().view(_INTEGERS[tensor.element_size()])
