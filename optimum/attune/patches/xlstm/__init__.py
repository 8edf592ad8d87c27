"""Repairs the backward pass of transformers' xLSTM, whose cache overwrites the state that autograd saved."""

from .switch import restore_xlstm, switch_xlstm

__all__ = ["restore_xlstm", "switch_xlstm"]
