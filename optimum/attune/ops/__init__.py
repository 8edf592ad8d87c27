"""What each operation means: its arguments, their checks, and the call to one backend."""

from ._attention import attention
from ._recurrences import gsa, wkv4, wkv6

__all__ = ["attention", "gsa", "wkv4", "wkv6"]
