"""Softmax attention: tiled kernels that never hold a [Tq, Tk] matrix."""
