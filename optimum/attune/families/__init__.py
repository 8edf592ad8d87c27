"""What is particular to an architecture of transformers, and cannot be found by trying its parts."""

from .blocks import feed_forward_blocks
from .table import Family, family_of

__all__ = ["Family", "family_of", "feed_forward_blocks"]
