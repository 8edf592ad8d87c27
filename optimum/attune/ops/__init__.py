"""What each operation means: its arguments, their checks, and the call to one backend."""

from ._attention import attention

__all__ = ["attention"]
