"""Whole Llama models with random weights: stock against patched."""

import copy
import functools
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from optimum import attune

from .base import Call, Case, Disagreement, Rival, Unavailable, ragged_lengths, real_tokens, require_close

# Two sound bf16 implementations drift apart by a few percent over 16 layers; a wrong mask gives an error near 1.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}


@dataclass(frozen=True)
class Size:
    layers: int
    hidden: int
    heads: int
    vocabulary: int
    dtype: torch.dtype
    batch: int
    length: int
    prompt: int  # As many tokens again are generated.


LARGE = Size(16, 2048, 32, 128_256, torch.bfloat16, batch=16, length=1024, prompt=128)
SMALL = Size(2, 256, 4, 2048, torch.float32, batch=8, length=256, prompt=16)


def _llama(head: str, size: Size, device: torch.device) -> Any:
    import transformers

    config = transformers.LlamaConfig(
        num_hidden_layers=size.layers,
        hidden_size=size.hidden,
        intermediate_size=4 * size.hidden,
        num_attention_heads=size.heads,
        num_key_value_heads=size.heads // 4,
        vocab_size=size.vocabulary,
        id2label={0: "reward"},
        pad_token_id=0,
        eos_token_id=None,  # So that every rival generates the same number of tokens.
    )
    torch.manual_seed(0)
    with device:
        return getattr(transformers, f"AutoModelFor{head}").from_config(config, dtype=size.dtype)


def _tokens(size: Size, rows: int, length: int, device: torch.device) -> Tensor:
    return torch.randint(1, size.vocabulary, (rows, length), device=device)


def _backward(model: Any, loss: Tensor) -> list[Tensor]:
    """Return the loss, and gradients that depend on every layer's attention."""
    loss.backward()
    attention = model.model.layers[0].self_attn
    gradients = [attention.q_proj.weight.grad, attention.v_proj.weight.grad]
    model.zero_grad()
    return [loss.detach(), *gradients]


def _patched(stock: Any, step: Callable[[Any], Any]) -> Call:
    model = copy.deepcopy(stock)
    attune.patch(model)
    return partial(step, model)


def _liger(stock: Any, step: Callable[[Any], Any]) -> Call:
    if importlib.util.find_spec("liger_kernel") is None:
        raise Unavailable("liger-kernel is not installed; it comes with the `peers` extra")
    if stock.device.type == "cpu":
        raise Unavailable("Liger-Kernel needs a GPU")
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    # Liger also rewrites transformers' module, which must hold during its own calls and no other rival's.
    model, names = copy.deepcopy(stock), vars(modeling_llama)
    with mock.patch.dict(names):
        apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=hasattr(model, "lm_head"))
        rewritten = dict(names)
    return mock.patch.dict(names, rewritten)(partial(step, model))


def _training_rivals(stock: Any, step: Callable[[Any], list[Tensor]]) -> dict[str, Rival]:
    stock.train()
    expected = functools.cache(partial(step, stock))

    def verify(results: list[Tensor]) -> dict[str, Any]:
        return require_close(results, expected(), TOLERANCE[stock.dtype])

    return {
        "stock": Rival("peer", lambda: partial(step, stock), verify),
        "patched": Rival("ours", partial(_patched, stock, step), verify),
        "Liger": Rival("peer", partial(_liger, stock, step), verify),
    }


def reward_pair(size: Size, device: torch.device) -> dict[str, Rival]:
    """Two forwards on ragged batches, and one backward."""
    stock = _llama("SequenceClassification", size, device)
    mask = real_tokens(ragged_lengths(size.batch // 2, size.length), device).long()
    pair = [_tokens(size, len(mask), size.length, device) * mask for _ in range(2)]

    def step(model: Any) -> list[Tensor]:
        chosen, rejected = (model(ids, attention_mask=mask, use_cache=False).logits for ids in pair)
        return _backward(model, -torch.nn.functional.logsigmoid((chosen - rejected).float()).mean())

    return _training_rivals(stock, step)


def causal_lm(size: Size, device: torch.device) -> dict[str, Rival]:
    stock = _llama("CausalLM", size, device)
    ids = _tokens(size, size.batch, size.length, device)
    return _training_rivals(stock, lambda model: _backward(model, model(ids, labels=ids, use_cache=False).loss))


def generate(size: Size, device: torch.device) -> dict[str, Rival]:
    stock = _llama("CausalLM", size, device).eval()
    prompt = _tokens(size, 1, size.prompt, device)
    mask = torch.ones_like(prompt)

    def step(model: Any) -> Tensor:
        return model.generate(prompt, attention_mask=mask, max_new_tokens=size.prompt, do_sample=False)

    @torch.no_grad()
    def verify(tokens: Tensor) -> dict[str, Any]:
        # Rounding may break a near tie either way, so each token must score as stock's best does, not equal it.
        if tokens.shape != (1, 2 * size.prompt):
            raise Disagreement(f"generated {tokens.shape[1] - size.prompt} tokens, not {size.prompt}")
        logits = stock(tokens, use_cache=False).logits[0, size.prompt - 1 : -1]
        picked = logits.gather(1, tokens[0, size.prompt :, None])[:, 0]
        return require_close([picked], [logits.amax(1)], TOLERANCE[size.dtype] / 4)

    return {
        "stock": Rival("peer", lambda: partial(step, stock), verify),
        "patched": Rival("ours", partial(_patched, stock, step), verify),
    }


def _cases(device_type: str, size: Size, min_rounds: int) -> Iterator[Case]:
    case = partial(Case, "model", device_type=device_type, timing={"seconds": 3.0, "min_rounds": min_rounds})
    llama, length, gated = f"Llama-{size.layers}x{size.hidden}", size.length, ("patched",)
    yield case(f"reward-pair {llama} B{size.batch // 2} T{length}", rivals=partial(reward_pair, size), gated=gated)
    # The gate's two processes share a device, and two sets of the large model's logits do not fit in 80 GB.
    fits_twice = gated if size is SMALL else ()
    yield case(f"causal-lm {llama} B{size.batch} T{length}", rivals=partial(causal_lm, size), gated=fits_twice)
    # Generation waits on the host, whose speed varies far more than a GPU's.
    timing = {"seconds": 3.0, "min_rounds": max(min_rounds, 6)}
    title = f"generate {llama} {size.prompt}+{size.prompt}"
    yield case(title, rivals=partial(generate, size), gated=gated, timing=timing)


CASES = (*_cases("cuda", LARGE, min_rounds=4), *_cases("cpu", SMALL, min_rounds=8))
