"""`fuse_loss`: a causal language model in training computes its loss without its logits."""

from .switch import restore_loss, switch_loss

__all__ = ["restore_loss", "switch_loss"]
