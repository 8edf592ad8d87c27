"""What PEFT's wrappers of a linear layer compute, so that fused operations can read through them."""

from typing import Any

from torch import nn

from ..patches.foreign import has_hooks, is_library_code
from ..patches.layers.projection import ADAPTER_READERS, Adapted, LowRank


def read_adapters(module: Any) -> Adapted | None:
    """None for any other module, and for variants such as DoRA."""
    kind = type(module)
    if not kind.__module__.startswith("peft.") or not is_library_code(kind.forward):
        return None
    if any(has_hooks(it) for it in module.modules() if it is not module):
        return None
    if kind.__name__ == "ModulesToSaveWrapper":
        copies = [module.modules_to_save[it] for it in module.active_adapters if it in module.modules_to_save]
        is_off = module.disable_adapters or not module.active_adapters
        return Adapted(module.original_module, ()) if is_off else Adapted(copies[0], ()) if len(copies) == 1 else None
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear") or module.fan_in_fan_out:
        return None
    if module.disable_adapters or module.merged:  # With both, its next call takes the adapters out of the weight.
        return None if module.disable_adapters and module.merged else Adapted(module.base_layer, ())
    names = [name for name in module.active_adapters if name in module.lora_A]
    terms = [LowRank(module.lora_A[it], module.lora_B[it], module.lora_dropout[it], module.scaling[it]) for it in names]
    is_plain = all(type(it.down) is type(it.up) is nn.Linear and it.up.bias is None for it in terms)
    has_variant = any(name in module.lora_variant for name in names)
    return Adapted(module.base_layer, tuple(terms)) if is_plain and not has_variant else None


ADAPTER_READERS.append(read_adapters)
