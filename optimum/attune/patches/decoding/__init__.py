"""Replays `generate`'s decoding step as a graph. It acts only while the model is on a device that can replay one."""

from transformers import GenerationMixin, PreTrainedModel

from ...runtime import graphs
from ..generation import wrap_generate
from ..patcher import Patcher
from .families import unsupported_reason
from .loop import GRAPHS, generate


def replay_decoding(patcher: Patcher) -> None:
    """`graph_decoding=False` also frees what was recorded."""
    for model in (it for it in patcher.each(PreTrainedModel) if isinstance(it, GenerationMixin)):
        if patcher.options(model).graph_decoding is False:
            patcher.state(model).caches.pop(GRAPHS, None)
            reason: str | None = "graph_decoding is off"
        elif not graphs.some_device_may_replay():
            reason = "this machine has no device that replays graphs"
        else:
            reason = unsupported_reason(model) or wrap_generate(patcher, model, generate)
        patcher.report(
            "decoding", model, not reason, reason or "on cuda, generate replays its decoding step as a graph"
        )
    patcher.report_absence("decoding", "holds no model that generates")
