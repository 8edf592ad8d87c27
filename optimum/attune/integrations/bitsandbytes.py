"""How the weight of one of bitsandbytes' 4-bit layers is read."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..patches.foreign import is_library_code
from ..patches.layers.projection import WEIGHT_READERS


def read_4bit(module: Any) -> Callable[[], Tensor] | None:
    """None for any other module, and for a weight that is stored for FSDP, or packed anew for a CPU."""
    kind = type(module)
    if (kind.__module__, kind.__name__) != ("bitsandbytes.nn.modules", "Linear4bit") or not is_library_code(
        kind.forward
    ):
        return None
    state = getattr(module.weight, "quant_state", None)
    is_usual = (
        state is not None and module.weight.element_size() == 1 and not getattr(state, "packing_format_for_cpu", False)
    )
    return functools.partial(_dequantised, module) if is_usual else None


def _dequantised(module: Any) -> Tensor:
    weight = module.weight
    return sys.modules["bitsandbytes.functional"].dequantize_4bit(weight.data, weight.quant_state)


WEIGHT_READERS.append(read_4bit)
