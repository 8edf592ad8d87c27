"""Everything that the sweep asks of one model type, as one row of its record."""

import contextlib
import copy
import functools

import torch

from optimum import attune

from . import comparison
from .comparison import Fault
from .inputs import real_outputs
from .models import build

PASSED, FAILED, NOT_RUN = "passed", "failed", "not run"


def examine(model_type):
    try:
        stock = build(model_type)
        reference, expected = _reference(stock)
        generated = _generated(stock)
        row = {"class": type(stock).__name__, "reference": reference, "stock_pair_fault": comparison.pair_loss(stock)}
    except Exception as error:
        return {"status": NOT_RUN, "reason": _summary(error)}
    try:
        return {"status": PASSED, **row, **_hold_against(stock, expected, generated)}
    except Exception as error:
        return {"status": FAILED, **row, "reason": _summary(error)}


def _hold_against(stock, expected, generated):
    patched = copy.deepcopy(stock)
    before = comparison.outline(patched)
    # Left to itself, the padding patch would find these batches too small to pack.
    packing = copy.deepcopy(stock)
    packs = "padding" in _applied(attune.patch(packing, skip_padding=True))
    patches = _applied(attune.patch(patched))

    found = [comparison.compare_steps(copy.deepcopy(model), expected) for model in (patched, *[packing] * packs)]
    errors = dict(zip(("outputs", "gradients"), map(max, zip(*found, strict=True)), strict=True))
    if generated:
        errors["generation"] = comparison.compare_generation(patched, generated)
    if (planted := comparison.error_without_masks(copy.deepcopy(patched), expected)) is None:
        patches.discard("attention")  # At most that of an image or audio encoder is patched.
    elif planted > 10 * comparison.TOLERANCE:
        errors["planted"] = planted
    else:
        raise Fault(f"the comparison is blind: without masks, outputs are off by only {planted:.1e}")
    if cause := comparison.pair_loss(patched):
        raise Fault(f"the pair loss fails, because of the {cause}")
    comparison.compare_unpatched(patched, before, stock)
    return {"patches": sorted(patches), "errors": {name: float(f"{error:.1e}") for name, error in errors.items()}}


def _applied(report):
    return {entry.patch for entry in report.entries if entry.applied}


def _reference(stock):
    """How stock is run, and its results. Two types need a way round the very faults that `patch` repairs."""
    name, outputs_of = {
        "rwkv": ("each row alone, without the cache", _row_by_row),
        "xlstm": ("without the cache", functools.partial(real_outputs, use_cache=False)),
    }.get(stock.config.model_type, (None, real_outputs))
    expected = comparison.stock_steps(copy.deepcopy(stock), outputs_of)
    for output, gradients in expected.values():
        if not all(tensor.isfinite().all() for tensor in (output, *gradients.values())):
            raise FloatingPointError("its outputs or gradients are not finite")
    return name, expected


def _row_by_row(model, batch):
    ids = batch["input_ids"]
    masks = batch.get("attention_mask", torch.ones_like(ids)).bool()
    rows = torch.cat([model(row[mask][None], use_cache=False).logits[0] for row, mask in zip(ids, masks, strict=True)])
    return rows if "attention_mask" in batch else rows.unflatten(0, ids.shape)


def _generated(stock):
    """Stock's logits for each padding at which it can generate. RWKV-4's are wrong for a batch."""
    logits = {}
    for padding in (None, "left") if stock.can_generate() and stock.config.model_type != "rwkv" else ():
        with contextlib.suppress(Exception):
            logits[padding] = comparison.generated_logits(copy.deepcopy(stock), padding)
    return logits


def _summary(error):
    text = " ".join(str(error).split())[:200]
    return text if isinstance(error, Fault) else f"{type(error).__name__}: {text}"
