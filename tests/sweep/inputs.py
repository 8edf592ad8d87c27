"""Padded batches for any text model, and the outputs that belong to their real tokens."""

import torch

from tests.patches import tiny

PADDINGS = (None, "left", "right")
_SIDE_INPUTS = {
    "bros": lambda rows, length: {"bbox": torch.rand(rows, length, 8)},
    "voxtral_realtime": lambda rows, length: {"input_features": torch.randn(rows, 128, 8 * length)},
    "lxmert": lambda rows, length: {
        "visual_feats": torch.randn(rows, 2, 2048),
        "visual_pos": torch.rand(rows, 2, 4),
    },
}


def batch_for(model, padding=None):
    batch = tiny.batch_for(model, padding)
    if padding and "decoder_input_ids" in batch:
        ids = batch["decoder_input_ids"]
        mask = torch.arange(ids.shape[1]) < torch.tensor([[4], [ids.shape[1]], [2]])
        batch["decoder_attention_mask"] = (mask.flip(1) if padding == "left" else mask).to(ids)
    if type(model).__name__.endswith("ForSequenceClassification") and model.config.is_encoder_decoder:
        batch = _ending_each_row(batch, model.config.eos_token_id)
    if side_inputs := _SIDE_INPUTS.get(model.config.model_type):
        torch.manual_seed(0)
        batch |= {name: it.to(model.device) for name, it in side_inputs(*batch["input_ids"].shape).items()}
    return batch


def _ending_each_row(batch, eos_token_id):
    """These classifiers make the decoder's input themselves, and pool at the end-of-sequence token."""
    batch = {name: it for name, it in batch.items() if not name.startswith("decoder_")}
    ids = batch["input_ids"]
    last = batch.get("attention_mask", torch.ones_like(ids)).cumsum(1).argmax(1, keepdim=True)
    return batch | {"input_ids": ids.scatter(1, last, eos_token_id)}


def real_outputs(model, batch, **options):
    """The logits or hidden states of the tokens that are not padding."""
    torch.manual_seed(0)  # Some routers add noise.
    outputs = model(**batch, **options)
    output = outputs["logits"] if "logits" in outputs else outputs[0]
    mask = batch.get("decoder_attention_mask", batch.get("attention_mask"))
    return output[mask.bool()] if mask is not None and output.shape[:2] == mask.shape else output
