"""The buffer table of a module that holds constants.

A constant never leaves `module._buffers`, so `.to()`, state dicts, copies and attribute reads run torch's own code.
Only `named_buffers()` changes, because that is where DDP finds what to broadcast. Libraries that place, load or trace
a model ask the same method and must be told everything, so the answer depends on who asks.
"""

import enum
import sys
import warnings
import weakref
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import _FrameAction as FrameAction
from torch._C._dynamo.eval_frame import _FrameExecStrategy as FrameExecStrategy
from torch._C._dynamo.eval_frame import set_code_exec_strategy

from .scalars import ScalarUse, as_float, is_readable


class Asker(enum.Enum):
    BROADCAST = enum.auto()  # DDP before a forward
    MOVER = enum.auto()  # may write into the tensors, or expects each attribute to be one
    READER = enum.auto()
    OTHER = enum.auto()


# The first matching module prefix decides. DDP's one broadcast at start-up comes from torch.distributed.utils,
# so constants that differ between ranks are made equal, as they are on stock.
_ASKERS = (
    ("torch.nn.parallel.distributed.", Asker.BROADCAST),
    ("torch.distributed.", Asker.MOVER),
    ("torch.jit.", Asker.MOVER),
    ("accelerate.", Asker.MOVER),
    ("deepspeed.", Asker.MOVER),
    ("diffusers.", Asker.READER),
    ("peft.", Asker.READER),
    ("torch.", Asker.READER),
    ("transformers.", Asker.READER),
)
_LISTING_METHODS = frozenset({"_named_members", "named_buffers", "buffers"})
_HEARTBEAT_NAME = "attune_heartbeat"
_heartbeats: dict[torch.device, Tensor] = {}


class BufferTable(dict):
    """Stands in for `module._buffers`. Look-ups are dict's own, so reading a constant costs what it did."""

    def __init__(self, owner: nn.Module | None = None) -> None:
        super().__init__()
        self._owner = None if owner is None else weakref.ref(owner)
        self.constants: dict[str, ScalarUse | None] = {}
        self.written: set[str] = set()  # taken for constants, then seen to change under DDP
        self._values: dict[str, float] = {}
        self._at_last_broadcast: dict[str, tuple[int, int]] | None = None

    def __reduce__(self) -> tuple:
        state = {"constants": self.constants, "written": self.written, "_values": self._values}
        return BufferTable, (self.owner,), (state, dict(super().items()))

    def __setstate__(self, state: tuple[dict, dict]) -> None:
        vars(self).update(state[0])
        self.update(state[1])

    @property
    def owner(self) -> nn.Module | None:
        return None if self._owner is None else self._owner()

    def __setitem__(self, name: str, tensor: Tensor | None) -> None:
        super().__setitem__(name, tensor)
        if self.constants.get(name) is None:
            return
        self.drop_float(name)
        if _asker(sys._getframe(1)) is Asker.MOVER:
            return
        # A float follows a move or a cast. Anything else may be about to be filled in, as after to_empty().
        if name in self._values and tensor is not None and is_readable(tensor):
            expected = torch.tensor(self._values[name], dtype=torch.float64, device="cpu").to(tensor.dtype)
            if expected.item() == tensor.item():
                self._show_float(name)

    def __delitem__(self, name: str) -> None:
        self.drop_float(name)
        self.constants.pop(name, None)
        super().__delitem__(name)

    def items(self) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return super().items()
        caller = sys._getframe(1)
        if caller.f_back is None or caller.f_back.f_code is not nn.Module._named_members.__code__:
            if caller.f_code.co_name == "_apply":
                self._at_last_broadcast = None
            elif caller.f_globals.get("__name__") == "torch.jit._recursive":  # scripting reads each as a tensor
                for name in self.constants:
                    self.drop_float(name)
            return super().items()
        asker = _asker(caller.f_back)
        if asker is Asker.MOVER:
            self._at_last_broadcast = None
            for name in self.constants:
                self.drop_float(name)
        if asker in (Asker.MOVER, Asker.READER):
            return super().items()
        heartbeat = self._watch() if asker is Asker.BROADCAST else []
        return [item for item in super().items() if item[0] not in self.constants] + heartbeat

    def refresh(self) -> None:
        """Accept the tensors as they are now, and derive the floats from them."""
        self._at_last_broadcast = None
        for name, use in self.constants.items():
            if use is not None:
                self.drop_float(name)
                self._show_float(name)

    def drop_float(self, name: str) -> None:
        """Let the attribute fall back on the tensor, which is always right."""
        if (owner := self.owner) is not None:
            vars(owner).pop(name, None)

    def _show_float(self, name: str) -> None:
        tensor, use, owner = self.get(name), self.constants[name], self.owner
        if tensor is None or use is None or owner is None or not is_readable(tensor):
            return
        if getattr(getattr(owner, "_hf_hook", None), "offload", False):  # accelerate's hook reads it as a tensor
            return
        self._values[name] = tensor.item()
        if (value := as_float(tensor, use, self, name)) is not None:
            vars(owner)[name] = value

    def _watch(self) -> list[tuple[str, Tensor]]:
        """Send a constant that changed between two DDP forwards back into the broadcast."""
        if self._at_last_broadcast is None:
            self.refresh()
        tensors = {name: tensor for name in self.constants if (tensor := self.get(name)) is not None}
        now = {name: (id(tensor), 0 if tensor.is_inference() else tensor._version) for name, tensor in tensors.items()}
        for name, before in (self._at_last_broadcast or {}).items():
            if now.get(name, before) != before:
                self.drop_float(name)
                del self.constants[name]
                self.written.add(name)
                warnings.warn(
                    f"The buffer {type(self.owner).__name__}.{name} was taken for a constant, but changed during "
                    "training. It is back in DDP's broadcast on this rank; every rank must write to it too.",
                    stacklevel=2,
                )
        self._at_last_broadcast = now
        # DDP stops asking once it finds no buffer at all. One shared byte keeps it asking where there is saved state.
        owner = self.owner
        for name, tensor in tensors.items():
            if owner is not None and name not in owner._non_persistent_buffers_set:
                return [(_HEARTBEAT_NAME, _heartbeat(tensor.device))]
        return []


# Under torch.compile(ddp), DDP's own code runs eagerly, and what it calls would be compiled apart from its caller.
set_code_exec_strategy(BufferTable.items.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def install(module: nn.Module, constants: dict[str, ScalarUse | None]) -> None:
    """Make exactly these buffers of `module` constants."""
    table = module._buffers
    if not isinstance(table, BufferTable):
        table = BufferTable(module)
        table.update(module._buffers)
        vars(module)["_buffers"] = table
        module.register_load_state_dict_post_hook(_after_load)
    for name in table.constants:
        table.drop_float(name)
    table.constants = dict(constants)
    table.refresh()


def uninstall(module: nn.Module) -> None:
    table = module._buffers
    if not isinstance(table, BufferTable):
        return
    for name in table.constants:
        vars(module).pop(name, None)
    vars(module)["_buffers"] = dict(table.items())
    hooks = module._load_state_dict_post_hooks
    for key in [key for key, hook in hooks.items() if hook is _after_load]:
        del hooks[key]


def _after_load(module: nn.Module, incompatible_keys: object) -> None:
    if isinstance(module._buffers, BufferTable):
        module._buffers.refresh()


def _asker(frame: FrameType) -> Asker:
    while frame.f_back is not None and frame.f_code.co_name in _LISTING_METHODS:
        frame = frame.f_back
    module = f"{frame.f_globals.get('__name__')}."
    asker = next((asker for prefix, asker in _ASKERS if module.startswith(prefix)), Asker.OTHER)
    # A model may ask one of its buffers for its device.
    code = frame.f_code
    is_method = asker is Asker.OTHER and code.co_argcount > 0 and code.co_varnames[0] == "self"
    return Asker.READER if is_method and isinstance(frame.f_locals.get("self"), nn.Module) else asker


def _heartbeat(device: torch.device) -> Tensor:
    if device not in _heartbeats:
        with torch.inference_mode(False):
            _heartbeats[device] = torch.zeros(1, dtype=torch.uint8, device=device)
    return _heartbeats[device]
