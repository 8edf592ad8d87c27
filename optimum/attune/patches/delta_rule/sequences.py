"""Tells a hybrid model's delta layers where its sequences lie. The mask that transformers builds for them cannot."""

from typing import Any, NamedTuple

from torch import Tensor

from ..._pickles import stored_as
from ...runtime.batch import Batch, boundaries
from ...runtime.packing import Packing, UnpackingCache
from ...runtime.sharing import Sharing
from ..calls import passed_cache
from ..state import Wrapper

KEYWORD = "attune_sequences"  # The model hands it down to each layer.


class Sequences(NamedTuple):
    real: Tensor | None = None  # [B, T], of the tokens that the layer is given
    cu_seqlens: Tensor | None = None  # over the rows of `whole`, laid end to end
    sharing: Sharing | None = None  # The layer is given distinct tokens.
    packing: Packing | None = None  # The layer is given a packed row, and fills a cache as the padded batch would.

    def whole(self, x: Tensor) -> Tensor:
        """With every token of every sequence."""
        if self.packing is not None:
            return self.packing.unpack(x)
        return x if self.sharing is None else self.sharing.to(x.device).spread(x)

    def as_given(self, x: Tensor) -> Tensor:
        if self.packing is not None:
            return self.packing.pack(x)
        return x if self.sharing is None else self.sharing.to(x.device).distinct(x)


@stored_as("sequences")
def hand_sequences_down(forward: Wrapper, base: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(batch := kwargs.get("attention_mask"), Batch):
        real, cache = batch.key_mask, passed_cache(kwargs)
        if real is not None and batch.sharing is not None:
            real = real.index_select(1, batch.sharing.firsts)
        if type(cache) is UnpackingCache:
            cu_seqlens = boundaries(batch.bounds(), batch.device) if len(batch.starts) else None
            kwargs[KEYWORD] = Sequences(real, cu_seqlens, packing=cache.packing)
        else:
            kwargs[KEYWORD] = Sequences(real, batch.cu_seqlens, batch.sharing)
    return forward(base, *args, **kwargs)
