"""Holds a model's own loss to stock's with every switch on, and counts what the fast paths really did."""

import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from optimum import attune
from optimum.attune.patches.calls import parameters_of
from tests.patches.tiny import relative_error

from .comparison import Fault, gradient_error, gradients_of, require_close
from .inputs import batch_for

_aten = torch.ops.aten
_LEFT_FACTOR = {_aten.mm.default: 0, _aten.addmm.default: 1, _aten._grouped_mm.default: 0}


class Rows(TorchDispatchMode):
    """Counts the rows that go into the products of linear layers and experts."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in _LEFT_FACTOR:
            self.count += len(args[_LEFT_FACTOR[op]])
        return op(*args, **(kwargs or {}))


def has_loss(model):
    return "labels" in parameters_of(model) and model.get_output_embeddings() is not None


def labelled(model, padding):
    """Every real token is scored, as a collator has it. A router's loss counts for much."""
    batch = batch_for(model, padding)
    ids = batch.get("decoder_input_ids", batch.get("input_ids"))
    real = batch.get("decoder_attention_mask", batch["attention_mask"]).bool()
    batch["labels"] = ids.roll(1, 0).masked_fill(~real, -100)
    if hasattr(model, "router_aux_loss_coef"):
        model.router_aux_loss_coef, batch["output_router_logits"] = 0.5, True
    return batch


def loss_step(model, padding):
    torch.manual_seed(0)
    loss = model.train()(**labelled(model, padding)).loss
    return loss.detach(), gradients_of(model, loss)


def compare_losses(stock, expected):
    """The largest error, and the paths that both steps took. `expected` has `loss_step`'s results by padding."""
    attune.patch(model := copy.deepcopy(stock), skip_padding=True, fuse_loss=True)
    errors = []
    for padding, (loss, gradients) in expected.items():
        ours = loss_step(model, padding)
        errors.append(require_close(relative_error(ours[0], loss), f"the loss with {padding} padding"))
        errors.append(require_close(gradient_error(ours[1], gradients), f"its gradients with {padding} padding"))
    is_fused = attune.stats(model).paths["loss"].taken == len(expected)
    if is_fused != any(it.applied for it in attune.patch(model).entries if it.patch == "loss"):
        raise Fault(f"the report is wrong about the loss: {attune.stats(model).paths['loss']}")
    return max(errors), is_fused


@torch.no_grad()
def shares_of_rows(stock, packing):
    """Of stock's, with padding on the left and on the right."""

    def rows(model, padding):
        with Rows() as counted:
            model.eval()(**batch_for(model, padding))
        return counted.count

    return [rows(packing, it) / rows(stock, it) for it in ("left", "right")]
