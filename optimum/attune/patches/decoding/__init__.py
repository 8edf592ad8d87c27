"""Replays `generate`'s decoding step as a graph. Where no device can, it still runs a leaner loop."""

from typing import Any

from transformers import GenerationMixin, PreTrainedModel

from ...families import family_of
from ...runtime import graphs
from ..attention.eager import calls_interface
from ..configs import NAME, implementation
from ..foreign import defining_class
from ..generation import wrap_generate
from ..patcher import REPLACED, Patcher
from ..state import state_of
from .loop import generate
from .plan import decoder_of
from .session import GRAPHS, decoder_forward

_ON = (
    "on cuda and in Gaudi's lazy mode, generate replays its step as a graph, if a first replay equals the ordinary one"
)


def replay_decoding(patcher: Patcher) -> None:
    """`graph_decoding=False` also frees what was recorded."""
    for model in (it for it in patcher.each(PreTrainedModel) if isinstance(it, GenerationMixin)):
        decoder, options = decoder_of(model), patcher.options(model)
        if options.graph_decoding is False:
            patcher.state(model).caches.pop(GRAPHS, None)
            reason: str | None = "graph_decoding is off"
        else:
            reason = _unsupported_reason(patcher, model, decoder) or wrap_generate(patcher, model, generate)
        if reason is None:  # The prompt and the loop gain without a graph too.
            patcher.wrap(decoder, decoder_forward, outermost=True)
        if options.graph_decoding is not False and not graphs.some_device_may_replay():
            reason = "this machine has no device that replays graphs"
        patcher.report("decoding", model, not reason, reason or _ON)
        reason = reason or (None if options.fast_sampling else "fast_sampling is off")
        patcher.report("sampling", model, not reason, reason or "on cuda, generate samples without sorting")
    for path in ("decoding", "sampling"):
        patcher.report_absence(path, "holds no model that generates")


def _unsupported_reason(patcher: Patcher, model: Any, decoder: Any) -> str | None:
    owner = defining_class(type(model), "generate")
    if owner.__module__.startswith("transformers.models.") and not family_of(model).passes_loop:
        return "it has a generate of its own"
    if decoder is None:
        return "it has no decoder apart from its head"
    if model.config.model_type == "rwkv" and state_of(decoder) is None:
        return "its layers are not patched"
    attention = [it for it in decoder.modules() if "Attention" in type(it).__name__]
    is_recurrent = not attention or family_of(model).keeps_bits or not family_of(model).package
    if not is_recurrent and (implementation(decoder) != NAME or not any(map(calls_interface, attention))):
        return "its attention is not patched"
    return None if patcher.can_wrap(decoder) else REPLACED
