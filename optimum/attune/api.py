"""`patch`, `unpatch` and `stats`."""

from torch import nn

from .backends.registry import require_known
from .integrations import peft  # noqa: F401  (It registers its reader.)
from .integrations.ddp import spare_constants
from .patches import legacy
from .patches.attention import switch_attention
from .patches.configs import restore_configs
from .patches.constants import use_floats
from .patches.decoding import replay_decoding
from .patches.experts import fuse_experts
from .patches.layers import fuse_layers
from .patches.loss import fuse_loss
from .patches.methods import remove_patches
from .patches.own_models import release_own_models, tie_own_models
from .patches.padding import skip_padding
from .patches.patcher import Patcher
from .patches.report import Report
from .patches.rwkv4 import switch_rwkv4
from .patches.state import Options, state_of
from .patches.static import keep_shapes_static
from .patches.xlstm import repair_xlstm
from .runtime.stats import Stats

# An earlier patch's wrapper runs around a later one's.
PATCHES = (
    switch_attention,
    use_floats,
    skip_padding,
    switch_rwkv4,
    repair_xlstm,
    tie_own_models,
    fuse_layers,
    fuse_experts,
    fuse_loss,
    keep_shapes_static,
    replay_decoding,
    spare_constants,
)


def patch(
    model: nn.Module,
    backend: str | None = None,
    *,
    skip_padding: bool | None = None,
    fuse_layers: bool | None = None,
    fuse_loss: bool | None = None,
    graph_decoding: bool | None = None,
    split_documents: bool | None = None,
) -> Report:
    """Patch a model in place, and report what was done and what was left. If it fails, the model is as it was.

    Patching again changes nothing and returns the full report. For each option, None keeps an earlier choice.

    Args:
        model: Any `nn.Module`: a transformers model, a wrapper around one, or a module that holds several.
        backend: The backend that this model always uses. By default one is chosen for each call.
        skip_padding: Run the layers on real tokens only. By default where it pays and nothing reads the padding.
        fuse_layers: Fuse norms, rotary embeddings, activations and experts. On by default.
        fuse_loss: In training, compute a language model's loss without its logits. Off by default.
        graph_decoding: Replay `generate`'s decoding step as a CUDA graph. On by default.
        split_documents: Keep documents apart wherever `position_ids` start again. On by default.
    """
    _require_module(model)
    require_known(backend)
    options = Options(backend, skip_padding, fuse_layers, fuse_loss, graph_decoding, split_documents)
    for name, switch in zip(Options._fields[1:], options[1:], strict=True):
        if switch is not None and not isinstance(switch, bool):
            raise TypeError(f"{name} must be True, False or None, got {type(switch).__name__}")
    return Patcher(model, options.over(legacy.remove_old_patches(model))).apply(PATCHES)


def unpatch(model: nn.Module) -> None:
    """Restore the stock model, in place. A model that is not patched stays as it is."""
    _require_module(model)
    legacy.remove_old_patches(model)
    restore_configs(model, filter(None, map(state_of, model.modules())))
    release_own_models(model)
    for module in model.modules():
        remove_patches(module)


def stats(model: nn.Module) -> Stats:
    """For each fast path, how many of the model's calls took it, and why the others did not."""
    _require_module(model)
    counters = {id(state.counters): state.counters for state in map(state_of, model.modules()) if state is not None}
    return Stats.of(type(model).__name__, counters.values())


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        hint = "; load it first, as with attune.AutoModel.from_pretrained" if isinstance(model, str) else ""
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}{hint}")
