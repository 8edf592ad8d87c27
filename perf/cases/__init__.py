"""What is measured. The gate runs these files against older revisions, so they use the public API only."""

import torch

from . import (
    attention,
    decode,
    delta_rule,
    families,
    generation,
    models,
    recurrence_steps,
    recurrences,
    rwkv_step,
    scale,
    sentences,
    trainers,
    watch,
)
from .base import Case


def cases_for(device: torch.device) -> dict[str, Case]:
    """Every case that runs on `device`, by name."""
    modules = (
        attention,
        decode,
        recurrences,
        recurrence_steps,
        delta_rule,
        models,
        families,
        generation,
        sentences,
        trainers,
        rwkv_step,
        scale,
        watch,
    )
    cases = [case for module in modules for case in module.CASES]
    return {case.name: case for case in cases if case.device_type in (None, device.type)}
