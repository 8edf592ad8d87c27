"""`patch` and `unpatch`: one walk over the table of patches."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from torch import nn

from ..backends.registry import require_known
from .attention import restore_attention, switch_attention
from .constants import repair_constants, restore_constants
from .decoding import restore_decoding, switch_decoding
from .layers import restore_layers, switch_layers
from .loss import restore_loss, switch_loss
from .own_models import release_backend, tie_backend
from .padding import restore_padding, switch_padding
from .report import Entry, Report, without_superseded
from .rwkv4 import restore_rwkv4, switch_rwkv4
from .static import keep_shapes_static, restore_shapes
from .xlstm import restore_xlstm, switch_xlstm


class Options(NamedTuple):
    """The keywords of `patch`."""

    backend: str | None
    skip_padding: bool | None
    fuse_layers: bool | None
    fuse_loss: bool | None
    graph_decoding: bool | None


class Patch(NamedTuple):
    """One reversible change. Both functions are idempotent, and keep what they need on the model's modules."""

    # Pushes the undoing of each edit onto the stack, which unwinds if this patch or a later one fails.
    apply: Callable[[nn.Module, Options, ExitStack], list[Entry]]
    restore: Callable[[nn.Module], None]


PATCHES = (
    Patch(lambda model, options, rollback: switch_attention(model, options.backend, rollback), restore_attention),
    Patch(lambda model, options, rollback: switch_rwkv4(model, options.backend, rollback), restore_rwkv4),
    Patch(lambda model, options, rollback: switch_xlstm(model, rollback), restore_xlstm),
    Patch(lambda model, options, rollback: tie_backend(model, options.backend, rollback), release_backend),
    Patch(lambda model, options, rollback: keep_shapes_static(model, rollback), restore_shapes),
    Patch(lambda model, it, rollback: switch_layers(model, it.fuse_layers, it.backend, rollback), restore_layers),
    Patch(lambda model, it, rollback: switch_padding(model, it.skip_padding, rollback), restore_padding),
    Patch(lambda model, it, rollback: switch_loss(model, it.fuse_loss, it.backend, rollback), restore_loss),
    Patch(lambda model, it, rollback: switch_decoding(model, it.graph_decoding, rollback), restore_decoding),
    # Atomic by itself, but pushes no undoing: it must stay last.
    Patch(lambda model, options, rollback: repair_constants(model), restore_constants),
)


def patch(
    model: nn.Module,
    backend: str | None = None,
    *,
    skip_padding: bool | None = None,
    fuse_layers: bool | None = None,
    fuse_loss: bool | None = None,
    graph_decoding: bool | None = None,
) -> Report:
    """Patch a model in place, and report what was done and what was left. If it fails, the model is as it was.

    Patching again changes nothing and returns the full report.

    Args:
        model: Any `nn.Module`: a transformers model, a wrapper around one, or a module that holds several.
        backend: The backend that this model always uses. None keeps an earlier choice, or else chooses per call.
        skip_padding: Run the layers on real tokens only; by default where it pays. Any None keeps an earlier choice.
        fuse_layers: Fuse norms, rotary embeddings and gated activations. On by default.
        fuse_loss: In training, compute a causal language model's loss without its logits. Off by default.
        graph_decoding: Replay `generate`'s decoding step as a CUDA graph. On by default.
    """
    _require_module(model)
    require_known(backend)
    options = Options(backend, skip_padding, fuse_layers, fuse_loss, graph_decoding)
    for name, switch in zip(Options._fields[1:], options[1:], strict=True):
        if switch is not None and not isinstance(switch, bool):
            raise TypeError(f"{name} must be True, False or None, got {type(switch).__name__}")
    with ExitStack() as rollback:
        entries = [entry for row in PATCHES for entry in row.apply(model, options, rollback)]
        rollback.pop_all()
    return Report(type(model).__name__, without_superseded(entries))


def unpatch(model: nn.Module) -> None:
    """Restore the stock model, in place. A model that is not patched stays as it is."""
    _require_module(model)
    for row in reversed(PATCHES):
        row.restore(model)


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        hint = "; load it first, as with attune.AutoModel.from_pretrained" if isinstance(model, str) else ""
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}{hint}")
