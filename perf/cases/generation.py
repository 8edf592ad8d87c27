"""`generate` at the shapes of published models. A time is that of a whole call, over its new tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import model_peers as ways
from .base import MODEL_ROUNDS, Call, Case, Disagreement, Rival, ragged_lengths, real_tokens, require_close
from .delta_rule import with_fla, without_fla
from .families import SHAPES, Shape, sizes
from .models import TOLERANCE

PROMPT = 256
_WHISPER = {"d_model": 768, "encoder_ffn_dim": 3072, "decoder_ffn_dim": 3072} | {
    f"{half}_{name}": 12 for half in ("encoder", "decoder") for name in ("layers", "attention_heads")
}
_T5 = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12, "decoder_start_token_id": 0}
MODELS = {
    **SHAPES,
    "Llama-3.2-1B": Shape("llama", 0, 0, sizes(16, 2048, 8192, 32, 8, 128_256) | {"tie_word_embeddings": True}),
    "Llama-3.1-8B": Shape("llama", 0, 0, sizes(32, 4096, 14_336, 32, 8, 128_256)),
    "Whisper-small": Shape("whisper", 0, 0, _WHISPER),
    "T5-base": Shape("t5", 0, 0, _T5),
}


class Task(NamedTuple):
    model: str
    against: str  # "stock", or "floor": a copy that moves as many bytes as a token reads weights
    rows: int = 1
    beams: int = 1
    top_p: float | None = None

    @property
    def tokens(self) -> int:
        return 128 if self.against == "stock" else 256


def _model(shape: Shape, device: torch.device) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(shape.model_type, **shape.fields)
    kind = {"whisper": "SpeechSeq2Seq", "t5": "Seq2SeqLM"}.get(shape.model_type, "CausalLM")
    torch.manual_seed(0)
    with device:
        model = getattr(transformers, f"AutoModelFor{kind}").from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config.update(begin_suppress_tokens=None, suppress_tokens=None, pad_token_id=0)
    return model


def _inputs(model: Any, rows: int) -> dict[str, Tensor]:
    if model.config.model_type == "whisper":
        return {"input_features": torch.randn(rows, 80, 3000, device=model.device, dtype=model.dtype)}
    mask = real_tokens(ragged_lengths(rows, PROMPT) if rows > 1 else [PROMPT], model.device).flip(1).long()
    return {"input_ids": torch.randint(5, 30_000, mask.shape, device=model.device) * mask, "attention_mask": mask}


def _floor(model: Any, tokens: int) -> Rival:
    weights = sum(it.nbytes for it in (*model.model.layers.parameters(), model.lm_head.weight))
    source = torch.randint(256, (weights // 2,), dtype=torch.uint8, device=model.device)
    target = torch.empty_like(source)

    def copies() -> Tensor:
        return [target.copy_(source) for _ in range(tokens)][-1]

    def verify(copy: Tensor) -> dict[str, Any]:
        if not torch.equal(copy, source):
            raise Disagreement("the copy differs")
        return {"bytes_moved": weights}

    return Rival("other", lambda: copies, verify)


def rivals(task: Task, device: torch.device) -> dict[str, Rival]:
    stock = _model(MODELS[task.model], device)
    inputs, count = _inputs(stock, task.rows), task.tokens
    options: dict[str, Any] = {"max_new_tokens": count, "num_beams": task.beams, "do_sample": False}
    options |= {"do_sample": True, "top_p": task.top_p, "top_k": 0} if task.top_p else {}
    # A token that random weights all but never give, so that the loops look for an end and find none.
    options |= {"eos_token_id": 4} if task.rows == 1 else {"eos_token_id": 4, "pad_token_id": 4}

    def step(model: Any) -> Tensor:
        return model.generate(**inputs, **options)

    @torch.no_grad()
    def verify(tokens: Tensor) -> dict[str, Any]:
        """Rounding may break a near tie either way, so a greedy token must score as stock's best does."""
        if stock.config.is_encoder_decoder:
            first = tokens.new_full((task.rows, 1), stock.config.decoder_start_token_id)
            new = tokens[:, 1:] if tokens[0, 0] == first[0, 0] else tokens
            logits = stock(**inputs, decoder_input_ids=torch.cat([first, new[:, :-1]], 1)).logits[-1]
        else:
            new = tokens[:, PROMPT:]
            logits = stock(tokens[-1:, :-1], use_cache=False).logits[0, PROMPT - 1 :]
        if new.shape[1] != count:
            raise Disagreement(f"generated {new.shape[1]} tokens, not {count}")
        picked = logits.gather(1, new[-1, :, None])
        if task.top_p:
            above = (logits.float().softmax(1) * (logits > picked)).sum(1)[new[-1] != 4]
            if above.max() > task.top_p + 0.02:
                raise Disagreement("a token lies outside the nucleus")
            return require_close([above.mean()], [above.new_tensor(task.top_p / 2)], 0.25)
        return require_close([picked[:, 0]], [logits.amax(1)], TOLERANCE[stock.dtype] / (1 if task.beams > 1 else 4))

    everyone: dict[str, Callable[[], Call]] = {"patched": partial(ways.patched, stock, step)}
    if task.top_p:
        everyone["patched, fast sampling"] = partial(ways.patched, stock, step, fast_sampling=True)
    ours = {name: Rival("ours", way, verify) for name, way in everyone.items()}
    if task.against == "floor":
        return {"copy": _floor(stock, count), **ours}
    plain = partial(step, stock)
    peers: dict[str, Callable[[], Call]] = {"stock": lambda: plain}
    if stock.config.model_type == "qwen3_5_text":
        peers = {"stock": partial(without_fla, plain), "stock with flash-linear-attention": partial(with_fla, plain)}
    return {name: Rival("peer", way, verify) for name, way in peers.items()} | ours


TASKS = {
    **{f"{name} B1": Task(name, "floor") for name in ("SmolLM2-135M", "Llama-3.2-1B", "Llama-3.1-8B")},
    "Llama-3.2-1B B64 top_p": Task("Llama-3.2-1B", "floor", rows=64, top_p=0.95),
    **{
        f"{name} B1": Task(name, "stock")
        for name in ("OLMo-2-1B", "Qwen3-30B-A3B, 4 layers", "Whisper-small", "T5-base")
    },
    "Qwen3.5-0.8B B1": Task("Qwen3.5-0.8B", "stock"),
    "Llama-3.2-1B 4 beams": Task("Llama-3.2-1B", "stock", beams=4),
}
_TIMING = {"min_rounds": MODEL_ROUNDS, "warm_ups": 2}  # The third call records its prompt.
CASES = tuple(
    Case("model", f"token {name}", "cuda", partial(rivals, task), steps=task.tokens, timing=_TIMING)
    for name, task in TASKS.items()
)
