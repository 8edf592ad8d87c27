"""Whether a backward pass fails through a carried cache, and whether `check` then says so."""

import copy
import inspect

import torch

from optimum import attune

from .comparison import IN_PLACE, Fault

_NAMES = ("cache", "cache_params", "past_key_values", "state")


def fails_across_segments(model):
    """A text in three parts, the last of one token. False too for a model that cannot be called so."""
    model = copy.deepcopy(model).train()
    name = next((name for name in _NAMES if name in inspect.signature(model.forward).parameters), None)
    if name is None or model.config.is_encoder_decoder:
        return False
    state, loss = None, 0
    try:
        for segment in torch.arange(3, 15)[None].split([6, 5, 1], dim=1):
            output = model(input_ids=segment, use_cache=True, **{name: state})
            state, loss = output[name], loss + output["logits" if "logits" in output else 0].sum()
        loss.backward()
    except Exception as error:
        return IN_PLACE in str(error)
    return False


def cache_fault(model):
    """None for a sound cache; else "repaired" or "named", by what `check` says of it."""
    if not fails_across_segments(model):
        return None
    findings = [it for it in attune.check(model) if it.kind == "in-place" and "carried state" in it.probes]
    if not findings:
        raise Fault("backward fails through its cache, and `check` does not name that")
    return "repaired" if all(finding.patch_repairs for finding in findings) else "named"
