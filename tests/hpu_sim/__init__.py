"""A simulated Gaudi: tensors whose device is "hpu", and a strict stand-in for `habana_frameworks`.

It checks logic, shapes and host reads. It says nothing about a card's speed or rounding.
"""

import importlib
import sys
from pathlib import Path


def install():
    """For the rest of this process, and before its first backward pass. PT_HPU_LAZY_MODE=1 picks lazy mode."""
    if "habana_frameworks" in sys.modules:
        raise RuntimeError("the real habana_frameworks is loaded; set PT_HPU_AUTOLOAD=0 to simulate beside it")
    sys.path.insert(0, str(Path(__file__).parent))
    importlib.import_module("habana_frameworks.torch")
