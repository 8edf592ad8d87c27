"""What each operation means: one file each, with its checks, its reference and its declaration."""

# Importing an operation declares it. These are private.
from . import (  # noqa: F401
    _cached_attention,
    _delta_step,
    _experts,
    _gated_norm,
    _glu,
    _layer_norm,
    _linear_cross_entropy,
    _rms_norm,
    _rotary,
    _sample,
    _short_convolution,
    _token_log_probs,
)
from ._attention import attention
from ._gated_delta_rule import gated_delta_rule
from ._gsa import gsa
from ._wkv4 import wkv4
from ._wkv6 import wkv6

__all__ = ["attention", "gated_delta_rule", "gsa", "wkv4", "wkv6"]
