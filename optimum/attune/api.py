"""`patch`, `unpatch` and `stats`."""

import functools
from typing import Any

from torch import nn

from .backends.registry import require_known
from .integrations import bitsandbytes, holders, peft, trl  # noqa: F401  (Two only register their readers.)
from .integrations.ddp import spare_constants
from .patches import legacy
from .patches.attention import switch_attention
from .patches.configs import restore_configs
from .patches.constants import use_floats
from .patches.decoding import replay_decoding
from .patches.delta_rule import switch_delta_rule
from .patches.experts import fuse_experts
from .patches.hub_kernels import outlast_hub_kernels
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
    switch_delta_rule,
    skip_padding,
    switch_rwkv4,
    repair_xlstm,
    tie_own_models,
    fuse_layers,
    fuse_experts,
    trl.score_for_trl,
    fuse_loss,
    keep_shapes_static,
    replay_decoding,
    spare_constants,
    outlast_hub_kernels,
)


def patch(
    model: Any,
    backend: str | None = None,
    *,
    skip_padding: bool | None = None,
    fuse_layers: bool | None = None,
    fuse_loss: bool | None = None,
    graph_decoding: bool | None = None,
    split_documents: bool | None = None,
    fast_sampling: bool | None = None,
    graph_layers: bool | None = None,
) -> Report:
    """Patch a model in place, and report what was done and what was left. If it fails, the model is as it was.

    Patching again changes nothing and returns the full report. For each option, None keeps an earlier choice.

    Args:
        model: Any `nn.Module`, or a trainer or a pipeline. Every model that it holds is patched, with the switches that
            are safe for that caller.
        backend: The backend that this model always uses. By default one is chosen for each call.
        skip_padding: Run the layers on distinct real tokens only. By default where it pays and nothing reads the rest.
        fuse_layers: Fuse norms, rotary embeddings, activations and experts. On by default.
        fuse_loss: In training, compute a language model's loss without its logits. Off, but under a trainer.
        graph_decoding: Replay `generate`'s decoding step as a CUDA graph. On by default.
        split_documents: Keep documents apart wherever `position_ids` start again. On by default.
        fast_sampling: Sample without sorting: from the same distribution, with other random numbers. Off, but under a
            trainer.
        graph_layers: Replay the layers' forward and backward passes as CUDA graphs. By default where the host is the
            limit and memory allows.
    """
    root = holders.root_of(model)
    require_known(backend)
    options = Options(
        backend, skip_padding, fuse_layers, fuse_loss, graph_decoding, split_documents, fast_sampling, graph_layers
    )
    for name, switch in zip(Options._fields[1:], options[1:], strict=True):
        if switch is not None and not isinstance(switch, bool):
            raise TypeError(f"{name} must be True, False or None, got {type(switch).__name__}")
    return _apply(options.over(legacy.remove_old_patches(root)), model)


def _apply(options: Options, target: Any) -> Report:
    root = holders.root_of(target)
    serve = functools.partial(holders.serve_trainer, target, functools.partial(_apply, options))
    return Patcher(root, options, holders.defaults_for(target, root)).apply((*PATCHES, serve), type(target).__name__)


def unpatch(model: Any) -> None:
    """Restore the stock model, or those of a trainer or a pipeline, in place. One that is not patched stays so."""
    root: nn.Module = holders.root_of(model)
    holders.release_trainer(model)
    legacy.remove_old_patches(root)
    restore_configs(root, filter(None, map(state_of, root.modules())))
    release_own_models(root)
    for module in root.modules():
        trl.release(module)
        remove_patches(module)


def stats(model: Any) -> Stats:
    """For each fast path, how many of the model's calls took it, and why the others did not."""
    states = filter(None, map(state_of, holders.root_of(model).modules()))
    return Stats.of(type(model).__name__, {id(it.counters): it.counters for it in states}.values())
