"""`fuse_loss`: a causal language model in training computes its loss without its logits."""

from transformers import GenerationMixin, PreTrainedModel

from ...families import family_of
from ..patcher import REPLACED, Patcher
from .forward import class_reason, head_reason, loss_backend, loss_forward, note_bypass

_OFF = "fuse_loss=True would return the loss without logits in training"


def fuse_loss(patcher: Patcher) -> None:
    for model in (it for it in patcher.each(PreTrainedModel) if isinstance(it, GenerationMixin)):
        options = patcher.options(model)
        reason = class_reason(model) or (None if patcher.can_wrap(model) else REPLACED)
        if options.fuse_loss and patcher.can_wrap(model):
            patcher.wrap(model, loss_forward)
            if patcher.can_wrap(model.base_model):
                patcher.prepare(model.base_model, note_bypass)
        reason = reason or (head_reason(model) if options.fuse_loss else _OFF)
        backend = loss_backend(options.backend)
        runs_on = "the fastest backend for each call" if backend is None else f"backend {backend!r}"
        patcher.report(
            "loss", model, not reason, reason or f"in training, returns the loss without logits; runs on {runs_on}"
        )
    patcher.report_absence("loss", "holds no causal language model")
