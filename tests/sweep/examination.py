"""Everything that the sweep asks of one model type, as one row of its record."""

import contextlib
import copy
import functools
import itertools
import os
import re
import warnings

import torch
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from optimum import attune
from tests.patches.decoding.simulated import counted_graphs
from tests.patches.tiny import relative_error

from . import comparison, fast_paths
from .caches import cache_fault
from .comparison import Fault
from .inputs import PADDINGS, real_outputs
from .models import build, build_classifier
from .uses import USES, documents_alone, greedy_tokens, has_documents, packed_documents

PASSED, FAILED, NOT_RUN = "passed", "failed", "not run"
PAIR_LOSS = "pair loss"
_PARTS = ("norms", "rotary", "activation")
_TRAINING = [(True, padding) for padding in PADDINGS]
_BOTH_MODES = list(itertools.product((True, False), PADDINGS))


class Skipped(Exception):
    """One check cannot be made, because stock gives nothing to compare with or the model is refused aloud."""


def examine(model_type):
    try:
        stock = build(model_type)
        # Reformer refuses backward in eval mode.
        expected = _steps_of(stock, _TRAINING if model_type == "reformer" else _BOTH_MODES)
        row = {"class": type(stock).__name__, "stock_pair_fault": comparison.pair_loss(stock)}
    except Exception as error:
        return {"status": NOT_RUN, "reason": _summary(error)}
    try:
        return {"status": PASSED, **row, **_hold_against(model_type, stock, expected)}
    except Exception as error:
        return {"status": FAILED, **row, "reason": _summary(error)}


def _hold_against(model_type, stock, expected):
    patched = copy.deepcopy(stock)
    before = comparison.outline(patched)
    patches = _applied(report := attune.patch(patched))
    variants = [patched, _packing(stock)] if "padding" in patches else [patched]

    found = [comparison.compare_steps(copy.deepcopy(model), expected) for model in variants]
    errors = dict(zip(("outputs", "gradients"), map(max, zip(*found, strict=True)), strict=True))
    if (planted := comparison.error_without_masks(copy.deepcopy(patched), expected)) is None:
        patches.discard("attention")  # At most that of an image or audio encoder is patched.
    elif planted > 10 * comparison.TOLERANCE:
        errors["planted"] = planted
    else:
        raise Fault(f"the comparison is blind: without masks, outputs are off by only {planted:.1e}")
    needs_statistics_kept = _require_pair_loss(patched)

    checks = {name: functools.partial(_compare_use, name, stock, variants) for name in USES}
    checks["classifier"] = functools.partial(_compare_classifier, model_type)
    checks["eager"] = functools.partial(_compare_eager, model_type, stock)
    checks["packed documents"] = functools.partial(_compare_documents, stock, variants)
    ran = {}  # what each fast path was seen to do
    if not patches.isdisjoint({"layers", "experts"}) and os.environ.get("TRITON_INTERPRET"):
        checks["fused kernels"] = functools.partial(_compare_fused, stock, ran)
    if fast_paths.has_loss(stock) and model_type not in _REFERENCES:
        checks["loss"] = functools.partial(_compare_losses, stock, ran)
    if "padding" in patches:
        checks["rows"] = functools.partial(_count_rows, stock, variants[1], ran)
    if (stock.can_generate() or model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) and model_type not in _REFERENCES:
        checks["decoding"] = functools.partial(_compare_decoding, model_type, stock, ran)
    checks["by name"] = functools.partial(_compare_by_name, model_type, expected)
    skipped = {PAIR_LOSS: "BatchNorm's statistics must stay in the broadcast"} if needs_statistics_kept else {}
    for name, check in checks.items():
        try:
            if (error := check()) is not None:
                errors[name] = error
        except Skipped as reason:
            skipped[name] = str(reason)
        except Exception as error:
            raise Fault(f"{name}: {_summary(error)}") from error

    comparison.compare_unpatched(patched, before, stock)
    errors = {name: float(f"{error:.1e}") for name, error in errors.items()}
    return {
        "patches": sorted(patches),
        "ran": ran | _details(report, ran),
        "errors": errors,
        "skipped": skipped,
        "cache_fault": cache_fault(stock),
    }


def _details(report, ran):
    """What the page says beyond yes or no."""
    words = {name: " ".join(it.detail for it in report.entries if it.patch == name and it.applied) for name in ran}
    details = {"parts": [part for part in _PARTS if part in words["layers"]]} if "layers" in ran else {}
    return details | ({"feed-forward only": True} if "feed-forward" in words.get("padding", "") else {})


def _compare_decoding(model_type, stock, ran):
    """On simulated graphs, which freeze Python's values and refuse host reads as real ones do."""
    with _on_stock():
        stock = stock if stock.can_generate() else build(model_type, auto=AutoModelForCausalLM, is_decoder=True)
        theirs = greedy_tokens(copy.deepcopy(stock))
        if not theirs[1].isfinite().all():
            raise FloatingPointError("its result is not finite")
    with counted_graphs(stock.device), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "generate goes on without a graph")
        attune.patch(model := copy.deepcopy(stock))
        ours = greedy_tokens(model)
    if ours[0] != theirs[0]:
        raise Fault("its greedy tokens differ")
    ran.update({"decoding": True} if attune.stats(model).paths["decoding"].taken else {})
    return comparison.require_close(relative_error(ours[1], theirs[1]), "its logits")


def _compare_use(name, stock, variants):
    if stock.config.model_type == "rwkv":
        raise Skipped("stock is wrong here, in ways that `patch` repairs")
    with _on_stock():
        theirs = USES[name](copy.deepcopy(stock))
        if theirs is None:
            return None
        if not theirs.isfinite().all():
            raise FloatingPointError("its result is not finite")
    variants = [copy.deepcopy(model) for model in variants]
    for model in variants if name == "documents" else ():
        attune.patch(model, split_documents=False)
    results = map(USES[name], variants)
    return max(comparison.require_close(relative_error(ours, theirs), "its result") for ours in results)


def _compare_documents(stock, variants):
    """Each document of a packed batch against the same one alone, on stock."""
    if not has_documents(stock):
        return None
    with _on_stock():
        theirs = documents_alone(copy.deepcopy(stock))
    results = (packed_documents(copy.deepcopy(model)) for model in variants)
    return max(comparison.require_close(relative_error(ours, theirs), "its result") for ours in results)


def _compare_losses(stock, ran):
    with _on_stock():
        expected = {it: fast_paths.loss_step(copy.deepcopy(stock), it) for it in ("left", "right")}
        if not all(it.isfinite().all() for loss, gradients in expected.values() for it in (loss, *gradients.values())):
            raise FloatingPointError("its loss or gradients are not finite")
    error, is_fused = fast_paths.compare_losses(stock, expected)
    ran.update({"loss": True} if is_fused else {})
    return error


def _count_rows(stock, packing, ran):
    if min(shares := fast_paths.shares_of_rows(copy.deepcopy(stock), copy.deepcopy(packing))) >= 1:
        raise Fault("the report says that padding is skipped, and no row is saved")
    ran.update({"padding": round(max(shares), 2)} if max(shares) < 1 else {})


def _compare_fused(stock, ran):
    """Triton's kernels for the layers' parts and the experts, in its interpreter."""
    errors, has_cache = [], getattr(stock.config.get_text_config(), "use_cache", False)
    for options in ({}, {"use_cache": False}) if has_cache else ({},):
        with _on_stock():
            theirs = comparison.short_step(copy.deepcopy(stock), **options)
        ours, paths = comparison.fused_step(stock, **options)
        if not paths:
            return None  # Only an activation is fused, or only the parts of an image encoder.
        ran.update(dict.fromkeys(sorted(paths), True))
        errors += relative_error(ours[0], theirs[0]), comparison.gradient_error(ours[1], theirs[1])
    return comparison.require_close(max(errors), "outputs and gradients")


def _compare_classifier(model_type):
    with _on_stock():
        if (stock := build_classifier(model_type)) is None:
            return None
        expected = _steps_of(stock, _TRAINING)
    patched = _packing(stock)
    _require_pair_loss(patched)
    return max(comparison.compare_steps(patched, expected))


def _compare_eager(model_type, default):
    """The other checks start from the implementation that transformers chooses."""
    if default.config._attn_implementation == "eager":
        return None
    with _on_stock():
        model = build(model_type, "eager")
        expected = _steps_of(model, _TRAINING[:2])
    attune.patch(model)
    return max(comparison.compare_steps(model, expected))


def _compare_by_name(model_type, expected):
    """With `attn_implementation="attune"` and no `patch`, a model may be refused, but must not change."""
    if model_type in _REFERENCES:
        return None
    try:
        model = build(model_type, "attune")
    except (KeyError, ValueError) as error:
        raise Skipped(f"refused with {_summary(error)}") from error
    try:
        return max(comparison.compare_steps(model, {case: expected[case] for case in _TRAINING}))
    except NotImplementedError as error:
        raise Skipped(f"refused with {_summary(error)}") from error


def _packing(stock):
    """Left to itself, the padding patch would find these batches too small to pack."""
    model = copy.deepcopy(stock)
    attune.patch(model, skip_padding=True)
    return model


def _require_pair_loss(patched):
    """Whether it fails only by BatchNorm's statistics, which are no constants, and which `patch` must leave."""
    if not (cause := comparison.pair_loss(patched)):
        return False
    if comparison.has_statistics(patched) and not comparison.pair_loss(patched, spare_statistics=True):
        return True
    raise Fault(f"the pair loss fails, because of the {cause}")


@contextlib.contextmanager
def _on_stock():
    try:
        yield
    except Exception as error:
        raise Skipped(f"stock fails with {_summary(error)}") from error


def _applied(report):
    return {entry.patch for entry in report.entries if entry.applied}


def _row_by_row(model, batch):
    ids = batch["input_ids"]
    masks = batch.get("attention_mask", torch.ones_like(ids)).bool()
    rows = torch.cat([model(row[mask][None], use_cache=False).logits[0] for row, mask in zip(ids, masks, strict=True)])
    return rows if "attention_mask" in batch else rows.unflatten(0, ids.shape)


# On stock, these need a way round the very faults that `patch` repairs.
_REFERENCES = {"rwkv": _row_by_row, "xlstm": functools.partial(real_outputs, use_cache=False)}


def _steps_of(stock, cases):
    return comparison.stock_steps(copy.deepcopy(stock), cases, _REFERENCES.get(stock.config.model_type, real_outputs))


def _summary(error):
    text = re.sub(r"/\S*/(?:site|dist)-packages/", "", str(error))  # The record must not depend on where it was made.
    text = " ".join(text.split())[:200]
    return text if isinstance(error, Fault) else f"{type(error).__name__}: {text}"
