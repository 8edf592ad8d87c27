"""Decides which layers and parts are understood, and replaces their `forward`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.modeling_layers import GradientCheckpointingLayer

from ..binding import assign, bind, is_bound, is_stock, unbind
from ..report import Entry
from . import forwards
from .forwards import CHOICE, PART_FORWARDS, Choice
from .known import LAYERS, MLPS, NORMS, Kind, activation_of, has_own_norm, kind_of
from .rewiring import has_known_rotary

_NAME = "layers"
_LABELS: dict[Kind | None, str] = {
    **dict.fromkeys(NORMS, "norms"),
    **dict.fromkeys(MLPS, "gated activation"),
    Kind.ATTENTION: "rotary embedding",
}
_OURS: tuple[Callable[..., Any], ...] = (forwards.layer_forward, forwards.gelu_forward, *PART_FORWARDS.values())
_GPT2_MLP = "transformers.models.gpt2.modeling_gpt2.GPT2MLP"
_OFF = "fuse_layers is off"


def switch_layers(root: nn.Module, wanted: bool | None, backend: str | None, rollback: ExitStack) -> list[Entry]:
    """`wanted=None` and `backend=None` keep an earlier choice."""
    entries: list[Entry] = []
    covered: set[nn.Module] = set()
    latest = None
    for path, module in root.named_modules():
        if module in covered:
            continue
        kind = kind_of(type(module).forward)
        if isinstance(module, PreTrainedModel):
            latest = None
        elif kind in LAYERS:
            covered.update(module.modules())
            latest = _choice(module, wanted, backend)
            entries += _switch_layer(path, module, latest, rollback)
        elif kind in NORMS and latest is not None:  # The final norm follows the last layer.
            objection = _objection(module, kind)
            _set(module, forwards.norm_forward, latest, objection is None, rollback)
            if objection and latest.wanted:
                entries.append(_entry(path, module, False, objection))
        elif f"{type(module).__module__}.{type(module).__name__}" == _GPT2_MLP:
            entries += _switch_gelu(_joined(path, "act"), module.act, wanted, rollback)
        elif _is_unknown_layer(module):
            covered.update(module.modules())
            entries.append(_entry(path, module, False, "is not known to compute what the fused kernels do"))
    return entries


def restore_layers(root: nn.Module) -> None:
    for module in root.modules():
        if vars(module).pop(CHOICE, None) is not None:
            _unbind(module)


def _choice(module: nn.Module, wanted: bool | None, backend: str | None) -> Choice:
    earlier = vars(module).get(CHOICE, Choice(wanted=True, tied=None))
    return Choice(earlier.wanted if wanted is None else wanted, earlier.tied if backend is None else backend)


def _switch_layer(path: str, layer: nn.Module, choice: Choice, rollback: ExitStack) -> Iterator[Entry]:
    objection = _replaced(layer, forwards.layer_forward) if choice.wanted else _OFF
    _set(layer, forwards.layer_forward, choice, objection is None, rollback)
    fused, left = [], []
    for name, part in layer.named_modules(prefix=path):
        if (kind := kind_of(type(part).forward)) in PART_FORWARDS:
            reason = objection or _objection(part, kind)
            _set(part, PART_FORWARDS[kind], choice, reason is None, rollback)
            if reason is None:
                fused.append(_LABELS[kind])
            else:
                left.append(_entry(name, part, False, reason))
    if objection or not fused:
        yield _entry(path, layer, False, objection or "none of its parts can be fused")
    else:
        where = "a backend" if choice.tied is None else f"backend {choice.tied!r}"
        yield _entry(path, layer, True, f"fused where {where} has them: {', '.join(sorted(set(fused)))}")
    if not objection:
        yield from left


def _switch_gelu(path: str, act: Any, wanted: bool | None, rollback: ExitStack) -> list[Entry]:
    if type(act) is not NewGELUActivation:
        return []
    choice = _choice(act, wanted, None)
    objection = _replaced(act, forwards.gelu_forward) if choice.wanted else _OFF
    _set(act, forwards.gelu_forward, choice, objection is None, rollback)
    return [_entry(path, act, objection is None, objection or "runs as one operation")]


def _objection(part: nn.Module, kind: Kind | None) -> str | None:
    if kind is Kind.OFFSET_NORM and has_own_norm(part):
        return "its _norm is not transformers' own"
    if kind is Kind.ATTENTION and not has_known_rotary(type(part).forward):
        return "its rotary embedding is not transformers' own"
    if kind in MLPS and activation_of(forwards.activation_in(part)) is None:
        return "its activation is neither SiLU nor GELU"
    return _replaced(part, PART_FORWARDS[kind])


def _replaced(module: nn.Module, ours: Callable[..., Any]) -> str | None:
    if is_stock(module, "forward") or is_bound(module, "forward", ours) or _is_wrapped(module):
        return None
    return "its forward was replaced or wrapped before patching"


def _is_wrapped(module: nn.Module) -> bool:
    """Whether something else has taken the place of our method, and may still call it."""
    is_ours = any(is_bound(module, "forward", function) for function in _OURS)
    return CHOICE in vars(module) and not is_ours and not is_stock(module, "forward")


def _is_unknown_layer(module: nn.Module) -> bool:
    """A layer of the sort that could be fused."""
    if not isinstance(module, GradientCheckpointingLayer) or type(module).__module__.startswith("optimum.attune."):
        return False
    return any(type(part).__name__.endswith("RMSNorm") for part in module.children())


def _set(module: nn.Module, ours: Callable[..., Any], choice: Choice, can: bool, rollback: ExitStack) -> None:
    if not is_stock(module, "forward") and CHOICE not in vars(module):
        return
    assign(module, CHOICE, choice if can else Choice(choice.wanted, choice.tied), rollback)
    if can and choice.wanted:
        bind(module, {"forward": ours}, rollback)
    elif is_bound(module, "forward", ours):
        rollback.callback(vars(module).update, dict(vars(module)))
        _unbind(module)


def _unbind(module: nn.Module) -> None:
    for function in _OURS:
        unbind(module, {"forward": function})


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _entry(path: str, module: nn.Module, applied: bool, detail: str) -> Entry:
    return Entry(_NAME, path, applied, f"{type(module).__name__}: {detail}")
