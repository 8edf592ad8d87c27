"""The ways to run one model: each has modules of its own, over the same weights."""

import copy
import importlib.util
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from optimum import attune

from .base import Call, Unavailable

Step = Callable[[Any], Any]
_VARLEN = "varlen_peer"


def twin(stock: Any) -> Any:
    """A copy with its own modules, config and gradients. The weights' memory is shared, since no step writes to it."""
    return copy.deepcopy(stock, {id(weight): torch.nn.Parameter(weight.detach()) for weight in stock.parameters()})


def patched(stock: Any, step: Step, **options: bool) -> Call:
    if missing := options.keys() - inspect.signature(attune.patch).parameters.keys():
        raise Unavailable(f"this revision's patch has no {', '.join(missing)}")
    model = twin(stock)
    attune.patch(model, **options)
    return partial(step, model)


def compiled(stock: Any, step: Step) -> Call:
    """The whole model, specialised to the batch's shape."""
    model = twin(stock)
    model.compile(dynamic=False)
    return partial(step, model)


def compiled_and_replayed(stock: Any, step: Step, warm_up: Step) -> Call:
    """With CUDA graphs, which a batch of one padded shape allows. They are recorded in the first three calls."""
    model = twin(stock)
    model.compile(dynamic=False, mode="reduce-overhead")

    def call(step: Step = step) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return step(model)

    for _ in range(3):
        call(warm_up)
    return call


def compiled_generation(stock: Any, step: Callable[..., Tensor], length: int) -> Call:
    """Given a static cache, transformers compiles its decoding step. Keeping one cache keeps the CUDA graph valid."""
    from transformers import StaticCache

    model = twin(stock)
    cache = StaticCache(config=model.config, max_cache_len=length)

    def call() -> Tensor:
        cache.reset()
        return step(model, past_key_values=cache)

    return call


def liger(stock: Any, step: Step, attention: str | None = None) -> Call:
    """All of its kernels for the model's family, the fused loss included."""
    if importlib.util.find_spec("liger_kernel") is None:
        raise Unavailable("liger-kernel is not installed; it comes with the `peers` extra")
    if stock.device.type == "cpu":
        raise Unavailable("Liger-Kernel needs a GPU")
    from liger_kernel import transformers as liger_kernels

    # Liger also rewrites transformers' module, which must hold during its own calls and no other rival's.
    model, names = twin(stock), vars(sys.modules[type(stock).__module__])
    apply = getattr(liger_kernels, f"apply_liger_kernel_to_{stock.config.model_type}")
    with mock.patch.dict(names):
        apply(model=model, fused_linear_cross_entropy=hasattr(model, "lm_head"))
        rewritten = dict(names)
    if attention is not None:
        model.config._attn_implementation = attention
    return mock.patch.dict(names, rewritten)(partial(step, model))


class Packed(NamedTuple):
    """A ragged batch as one row, as a flattening collator would make it."""

    ids: Tensor  # [1, T]
    positions: Tensor  # [1, T]
    bounds: Tensor  # int32 [B + 1]
    last_tokens: Tensor  # [B]
    longest: int

    @classmethod
    def of(cls, ids: Tensor, mask: Tensor) -> "Packed":
        real, ends = mask.bool(), mask.sum(1).cumsum(0)
        bounds = torch.nn.functional.pad(ends, (1, 0)).int()
        return cls(ids[real][None], (mask.cumsum(1) - 1)[real][None], bounds, ends - 1, int(mask.sum(1).max()))

    def rewards(self, model: Any) -> Tensor:
        outputs = model.model(self.ids, position_ids=self.positions, use_cache=False, packed=self)
        return model.score(outputs.last_hidden_state.squeeze(0)[self.last_tokens])


def liger_packed(stock: Any, step: Step) -> Call:
    """For a step on `Packed` batches. Attention is FlashAttention-2's varlen kernel, with no mask to build or read."""
    from transformers import AttentionInterface

    AttentionInterface.register(_VARLEN, _varlen_attention)
    return liger(stock, step, _VARLEN)


def _varlen_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: None, *, packed: Packed, **unused: Any
) -> tuple[Tensor, None]:
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
    sizes = (packed.bounds, packed.bounds, packed.longest, packed.longest)
    return torch.ops.aten._flash_attention_forward(q, k, v, *sizes, 0.0, True, False)[0].unsqueeze(0), None
