"""A padded training step of other families than Llama, with new lengths at every call, and a layer of experts alone."""

import functools
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import model_peers as ways
from .base import MODEL_ROUNDS, Call, Case, Rival, require_close
from .delta_rule import with_fla, without_fla
from .models import COMPILED, TOLERANCE

_MASKED_SHARE = 0.15


class Shape(NamedTuple):
    model_type: str
    batch: int
    length: int
    fields: dict[str, Any]  # those that differ from its config's defaults
    is_masked: bool = False


def sizes(layers: int, hidden: int, mlp: int, heads: int, key_heads: int, vocabulary: int) -> dict[str, int]:
    names = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    return dict(zip(names.split(), (layers, hidden, mlp, heads, key_heads, vocabulary), strict=True))


_QWEN3_MOE = sizes(4, 2048, 6144, 32, 4, 151_936) | {"head_dim": 128, "norm_topk_prob": True}
_TIED = {"tie_word_embeddings": True}
QWEN3_5 = sizes(24, 1024, 3584, 8, 2, 248_320) | _TIED | {"head_dim": 256, "linear_num_value_heads": 16}
_MINILM = {"num_hidden_layers": 6, "hidden_size": 384, "intermediate_size": 1536}
HOST_BOUND = ("SmolLM2-135M", "Qwen3-0.6B", "BERT-base")
ORDINARY = "patched, no graphs"
WARM_UPS = 16  # Most sizes of the packed row have come up by then, and have been recorded.
SHAPES = {
    "SmolLM2-135M": Shape("llama", 8, 512, sizes(30, 576, 1536, 9, 3, 49_152) | _TIED),
    "Qwen3-0.6B": Shape("qwen3", 8, 1024, sizes(28, 1024, 3072, 16, 8, 151_936) | _TIED),
    "OLMo-2-1B": Shape("olmo2", 8, 1024, sizes(16, 2048, 8192, 16, 16, 100_352)),
    "SmolLM3-3B, 12 layers": Shape("smollm3", 8, 1024, sizes(12, 2048, 11_008, 16, 4, 128_256)),
    "Qwen3-30B-A3B, 4 layers": Shape("qwen3_moe", 8, 1024, _QWEN3_MOE),
    "Qwen3.5-0.8B": Shape("qwen3_5_text", 4, 1024, QWEN3_5),
    "BERT-base": Shape("bert", 32, 512, {}, is_masked=True),
    "RoBERTa-base": Shape("roberta", 32, 512, {"vocab_size": 50_265, "max_position_embeddings": 514}, is_masked=True),
    "ModernBERT-base": Shape("modernbert", 32, 512, {}, is_masked=True),
}


def model_of(shape: Shape, device: torch.device) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(shape.model_type, **shape.fields)
    auto = transformers.AutoModelForMaskedLM if shape.is_masked else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    with device:
        return auto.from_config(config, dtype=torch.bfloat16).train()


def ragged_batches(shape: Shape, config: Any, device: torch.device) -> Iterator[dict[str, Any]]:
    """The same ones for each rival. Each row has a length from a band of its own, between T/8 and T."""
    generator, size = torch.Generator(device).manual_seed(0), (shape.batch, shape.length)
    draw = partial(torch.rand, generator=generator, device=device)
    while True:
        shares = (torch.arange(shape.batch, device=device) + draw(shape.batch)) / shape.batch
        real = torch.arange(shape.length, device=device) < (shape.length * (1 + 7 * shares) / 8)[:, None]
        ids = torch.where(real, (draw(size) * 30_000).long() + 5, config.pad_token_id or 0)
        scored = real & (draw(size) < _MASKED_SHARE) if shape.is_masked else real
        batch = {"input_ids": ids, "attention_mask": real.long(), "labels": torch.where(scored, ids, -100)}
        yield batch if shape.is_masked else batch | {"use_cache": False}


def _step(batches: Iterator[dict[str, Any]], model: Any) -> list[Tensor]:
    """The loss, and the gradient of the token embedding, which depends on every layer."""
    loss = model(**next(batches)).loss
    loss.backward()
    gradient = model.get_input_embeddings().weight.grad
    model.zero_grad()
    return [loss.detach(), gradient]


def padded_step(shape: Shape, device: torch.device) -> dict[str, Rival]:
    stock = model_of(shape, device)

    def step() -> ways.Step:
        return partial(_step, ragged_batches(shape, stock.config, device))

    expected = functools.cache(lambda: step()(stock))
    # Dropout draws other masks on a packed row, and a near tie may send a token to another expert.
    is_random = shape.model_type in ("bert", "roberta", "qwen3_moe")

    def verify(results: list[Tensor]) -> dict[str, Any]:
        found, wanted = ([it[0], it[1].float().norm() if is_random else it[1]] for it in (results, expected()))
        return require_close(found, wanted, TOLERANCE[stock.dtype])

    everyone: dict[str, Callable[[], Call]] = {
        "stock": lambda: partial(step(), stock),
        "patched": partial(ways.patched, stock, step()),
        "patched, fused loss": partial(ways.patched, stock, step(), fuse_loss=True),
    }
    if shape.model_type == "qwen3_5_text":
        everyone["stock"] = lambda: without_fla(partial(step(), stock))
        everyone["stock with flash-linear-attention"] = lambda: with_fla(partial(step(), stock))
        everyone[ORDINARY] = partial(ways.patched, stock, step(), fuse_loss=True, graph_layers=False)
    elif any(shape is SHAPES[it] for it in HOST_BOUND):
        everyone[ORDINARY] = partial(ways.patched, stock, step(), fuse_loss=True, graph_layers=False)
        everyone[COMPILED] = partial(ways.compiled_and_replayed, stock, step(), step())
    elif not shape.is_masked:
        everyone["Liger"] = partial(ways.liger, stock, step())
    return {name: Rival("ours" if "patched" in name else "peer", way, verify) for name, way in everyone.items()}


def embedding(shape: Shape, device: torch.device) -> dict[str, Rival]:
    """The mean of an encoder's output over each row's real tokens, as a sentence's vector."""
    stock = model_of(shape, device).base_model.eval()
    batches = [
        {name: it[name] for name in ("input_ids", "attention_mask")}
        for it in itertools.islice(ragged_batches(shape, stock.config, device), 64)
    ]

    @torch.inference_mode()
    def vectors(batches: Iterator[dict[str, Any]], model: Any) -> list[Tensor]:
        hidden = model(**(batch := next(batches))).last_hidden_state
        mask = batch["attention_mask"][..., None]
        return [(hidden * mask).sum(1) / mask.sum(1)]

    def step() -> ways.Step:
        return partial(vectors, itertools.cycle(batches))

    def verify(results: list[Tensor]) -> dict[str, Any]:
        return require_close(results, step()(stock), TOLERANCE[stock.dtype] / 4)

    everyone: dict[str, Callable[[], Call]] = {
        "stock": lambda: partial(step(), stock),
        "patched": partial(ways.patched, stock, step()),
        "patched, skip_padding": partial(ways.patched, stock, step(), skip_padding=True),
        ORDINARY: partial(ways.patched, stock, step(), skip_padding=True, graph_layers=False),
        "patched, no graphs, padding kept": partial(ways.patched, stock, step(), graph_layers=False),
        COMPILED: partial(ways.compiled_and_replayed, stock, step(), step()),
    }
    return {name: Rival("ours" if "patched" in name else "peer", way, verify) for name, way in everyone.items()}


def expert_layer(tokens: int, device: torch.device) -> dict[str, Rival]:
    """The router and the experts, forward and backward, without padding."""
    fields = _QWEN3_MOE | {"num_hidden_layers": 1, "vocab_size": 8}
    model = model_of(Shape("qwen3_moe", 1, tokens, fields), device)
    model.set_experts_implementation("grouped_mm")
    x, d_out = torch.randn(2, 1, tokens, model.config.hidden_size, device=device, dtype=model.dtype)
    x = x.clone().requires_grad_()

    def step(model: Any) -> list[Tensor]:
        block = model.model.layers[0].mlp
        return [out := block(x), *torch.autograd.grad(out, [x, *block.parameters()], d_out)]

    expected = functools.cache(partial(step, model))

    def verify(results: list[Tensor]) -> dict[str, Any]:
        return require_close(results, expected(), TOLERANCE[model.dtype] / 4)

    return {
        "grouped_mm": Rival("peer", lambda: partial(step, model), verify),
        "Liger": Rival("peer", partial(ways.liger, model, step), verify),
        "patched": Rival("ours", partial(ways.patched, model, step), verify),
    }


_TIMING = {"seconds": 3.0, "min_rounds": MODEL_ROUNDS, "warm_ups": WARM_UPS}
_case = partial(Case, "model", device_type="cuda", timing=_TIMING)
CASES = tuple(
    itertools.chain(
        (
            _case(f"padded step {name} B{shape.batch} T{shape.length}", rivals=partial(padded_step, shape))
            for name, shape in SHAPES.items()
        ),
        [
            _case(
                "embedding all-MiniLM-L6-v2 B32 T256", rivals=partial(embedding, Shape("bert", 32, 256, _MINILM, True))
            )
        ],
        [_case("expert layer Qwen3-30B-A3B T8192", rivals=partial(expert_layer, 8192), gated=("patched",))],
    )
)
