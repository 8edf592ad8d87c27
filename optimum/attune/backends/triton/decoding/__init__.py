"""Kernels for one new token of each row, whose time is that of reading the weights and the cache."""

import functools
import importlib
from typing import Any

from torch import Tensor

from ...base import Chain, Sampling


@functools.cache
def _file(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


class TritonDecoding:
    """They are launched directly and have no gradient, so callers keep them from compilers and from autograd."""

    def token_chain(self, chain: Chain, *tensors: Any) -> tuple[Tensor, ...]:
        return _file("chain").run(chain, tensors)

    def cached_attention(self, *tensors: Any, **options: Any) -> Tensor:
        return _file("attention").attend(*tensors, **options)

    def sample(self, scores: Tensor, sampling: Sampling) -> Tensor:
        return _file("sampling").sample(scores, sampling)
