"""Whole Llama models with random weights: patched against stock and the peers."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import model_peers as ways
from .base import MODEL_ROUNDS, Call, Case, Disagreement, Rival, ragged_lengths, real_tokens, require_close

FUSED_LOSS = "patched, fused loss"
COMPILED = "torch.compile"  # One name in every case, so that one --skip-rival leaves all of them out.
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
    mlp: int | None = None  # By default four times `hidden`.
    group: int = 4  # Query heads for each key/value head.


LARGE = Size(16, 2048, 32, 128_256, torch.bfloat16, batch=16, length=1024, prompt=128)
SMALL = Size(2, 256, 4, 2048, torch.float32, batch=8, length=256, prompt=16)
SMOLLM2 = Size(30, 576, 9, 49_152, torch.float32, batch=8, length=128, prompt=16, mlp=1536, group=3)
TINY = replace(SMALL, batch=2, length=16)


def llama(head: str, size: Size, device: torch.device) -> Any:
    import transformers

    config = transformers.LlamaConfig(
        num_hidden_layers=size.layers,
        hidden_size=size.hidden,
        intermediate_size=size.mlp or 4 * size.hidden,
        num_attention_heads=size.heads,
        num_key_value_heads=size.heads // size.group,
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


def _training_rivals(stock: Any, step: ways.Step, others: dict[str, Callable[[], Call]]) -> dict[str, Rival]:
    stock.train()
    expected = functools.cache(partial(step, stock))

    def verify(results: list[Tensor]) -> dict[str, Any]:
        return require_close(results, expected(), TOLERANCE[stock.dtype])

    return _rivals(stock, step, others, verify)


def _rivals(stock: Any, step: ways.Step, others: dict[str, Callable[[], Call]], verify: Any) -> dict[str, Rival]:
    everyone = {"stock": lambda: partial(step, stock), "patched": partial(ways.patched, stock, step), **others}
    return {name: Rival("ours" if "patched" in name else "peer", way, verify) for name, way in everyone.items()}


def _preference(model: Any, chosen: Tensor, rejected: Tensor) -> list[Tensor]:
    return _backward(model, -torch.nn.functional.logsigmoid((chosen - rejected).float()).mean())


def reward_pair(size: Size, device: torch.device) -> dict[str, Rival]:
    """Two forwards on ragged batches, and one backward."""
    stock = llama("SequenceClassification", size, device)
    mask = real_tokens(ragged_lengths(size.batch // 2, size.length), device).long()
    pair = [_tokens(size, len(mask), size.length, device) * mask for _ in range(2)]
    packed_pair = [ways.Packed.of(ids, mask) for ids in pair]

    def step(model: Any) -> list[Tensor]:
        return _preference(model, *(model(ids, attention_mask=mask, use_cache=False).logits for ids in pair))

    def packed_step(model: Any) -> list[Tensor]:
        return _preference(model, *(batch.rewards(model) for batch in packed_pair))

    others = {
        "Liger": partial(ways.liger, stock, step),
        "Liger, packed by hand": partial(ways.liger_packed, stock, packed_step),
    }
    if device.type != "cpu":
        others[COMPILED] = partial(ways.compiled, stock, step)
    return _training_rivals(stock, step, others)


def causal_lm(size: Size, device: torch.device) -> dict[str, Rival]:
    stock = llama("CausalLM", size, device)
    ids = _tokens(size, size.batch, size.length, device)

    def step(model: Any) -> list[Tensor]:
        return _backward(model, model(ids, labels=ids, use_cache=False).loss)

    others = {FUSED_LOSS: partial(ways.patched, stock, step, fuse_loss=True), "Liger": partial(ways.liger, stock, step)}
    return _training_rivals(stock, step, others)


def unpadded(size: Size, trains: bool, device: torch.device) -> dict[str, Rival]:
    """With the mask of ones that a tokenizer gives. There is nothing to skip, so a tiny batch shows the overhead."""
    stock = llama("CausalLM", size, device).eval()
    ids = _tokens(size, size.batch, size.length, device)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}

    def step(model: Any) -> list[Tensor]:
        return _backward(model, model(**batch, labels=ids).loss)

    @torch.no_grad()
    def forward(model: Any) -> list[Tensor]:
        return [model(**batch).logits]

    if trains:
        return _training_rivals(stock, step, {FUSED_LOSS: partial(ways.patched, stock, step, fuse_loss=True)})
    return _rivals(stock, forward, {}, lambda logits: require_close(logits, forward(stock), TOLERANCE[size.dtype]))


def generate(size: Size, device: torch.device) -> dict[str, Rival]:
    stock = llama("CausalLM", size, device).eval()
    prompt = _tokens(size, 1, size.prompt, device)
    mask = torch.ones_like(prompt)

    def step(model: Any, **options: Any) -> Tensor:
        return model.generate(prompt, attention_mask=mask, max_new_tokens=size.prompt, do_sample=False, **options)

    @torch.no_grad()
    def verify(tokens: Tensor) -> dict[str, Any]:
        # Rounding may break a near tie either way, so each token must score as stock's best does, not equal it.
        if tokens.shape != (1, 2 * size.prompt):
            raise Disagreement(f"generated {tokens.shape[1] - size.prompt} tokens, not {size.prompt}")
        logits = stock(tokens, use_cache=False).logits[0, size.prompt - 1 : -1]
        picked = logits.gather(1, tokens[0, size.prompt :, None])[:, 0]
        return require_close([picked], [logits.amax(1)], TOLERANCE[size.dtype] / 4)

    compiled = partial(ways.compiled_generation, stock, step, 2 * size.prompt)
    return _rivals(stock, step, {} if device.type == "cpu" else {COMPILED: compiled}, verify)


def _cases(device_type: str, size: Size) -> Iterator[Case]:
    case = partial(Case, "model", device_type=device_type, timing={"seconds": 3.0, "min_rounds": MODEL_ROUNDS})
    llama, length, gated = f"Llama-{size.layers}x{size.hidden}", size.length, ("patched",)
    yield case(f"reward-pair {llama} B{size.batch // 2} T{length}", rivals=partial(reward_pair, size), gated=gated)
    # The gate's two processes share a device, and two sets of the large model's logits do not fit in 80 GB.
    fits_twice = gated if size is SMALL else ()
    yield case(f"causal-lm {llama} B{size.batch} T{length}", rivals=partial(causal_lm, size), gated=fits_twice)
    # Small calls wait on the host, whose speed varies far more than a GPU's.
    timing = {"min_rounds": 150, "max_rounds": 150}
    generation = partial(case, timing=timing) if size is SMALL else case
    yield generation(f"generate {llama} {size.prompt}+{size.prompt}", rivals=partial(generate, size), gated=gated)

    tiny = replace(TINY, dtype=size.dtype)
    for kind, trains in (("step", True), ("forward", False)):
        title = f"tiny unpadded {kind} Llama-{tiny.layers}x{tiny.hidden} B{tiny.batch} T{tiny.length}"
        yield case(title, rivals=partial(unpadded, tiny, trains), timing=timing)


CASES = (
    *_cases("cuda", LARGE),
    *_cases("cpu", SMALL),
    Case(
        "model",
        f"reward-pair SmolLM2-135M B{SMOLLM2.batch // 2} T{SMOLLM2.length}",
        "cpu",
        partial(reward_pair, SMOLLM2),
        timing={"min_rounds": MODEL_ROUNDS},
    ),
    Case(
        "model",
        f"generate SmolLM2-135M {SMOLLM2.prompt}+{SMOLLM2.prompt}",
        "cpu",
        partial(generate, SMOLLM2),
        timing={"min_rounds": 30},
    ),
)
