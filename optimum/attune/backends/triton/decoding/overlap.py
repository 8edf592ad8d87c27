"""From Hopper on, a kernel may start while the one before it ends, and read its weights meanwhile."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..launching import card


def overlaps(device: torch.device) -> bool:
    return card(device).capability >= 90


@triton.jit
def await_inputs(SPEC: tl.constexpr):
    """Before it, a program writes nothing, and reads nothing that the kernels just before it write."""
    if SPEC.overlaps:
        gdc_launch_dependents()
        gdc_wait()
