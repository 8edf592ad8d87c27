"""`fuse_loss`: a language model in training computes its loss without its logits."""

from transformers import PreTrainedModel

from ..patcher import REPLACED, Patcher
from .forward import loss_backend, loss_forward, note_bypass
from .reasons import HEAD, class_reason, head_path, head_reason

_OFF = "fuse_loss=True would return the loss without logits in training"


def fuse_loss(patcher: Patcher) -> None:
    for model in patcher.each(PreTrainedModel):
        if (path := head_path(model)) is None or any(HEAD in patcher.settings(it) for it in patcher.ancestors(model)):
            continue
        options = patcher.options(model)
        reason = class_reason(model) or (None if patcher.can_wrap(model) else REPLACED)
        if options.fuse_loss and patcher.can_wrap(model):
            patcher.wrap(model, loss_forward)
            patcher.state(model).settings[HEAD] = path
            if model.base_model is not model and patcher.can_wrap(model.base_model):
                patcher.prepare(model.base_model, note_bypass)
        reason = reason or (head_reason(model) if options.fuse_loss else _OFF)
        backend = loss_backend(options.backend)
        runs_on = "the fastest backend for each call" if backend is None else f"backend {backend!r}"
        patcher.report(
            "loss", model, not reason, reason or f"in training, returns the loss without logits; runs on {runs_on}"
        )
    patcher.report_absence("loss", "holds no language model with a head")
