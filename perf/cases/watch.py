"""What the NaN watch costs: a whole optimizer step of a patched Llama, unwatched against watched."""

import contextlib
import tempfile
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optimum import attune

from .base import Call, Case, Disagreement, Rival, Unavailable
from .model_peers import twin
from .models import LARGE, SMOLLM2, Size, _llama, _tokens


def optimizer_step(size: Size, device: torch.device) -> dict[str, Rival]:
    """The quickest step that the project offers, which makes the watch's share the largest."""
    stock = _llama("CausalLM", size, device).train()
    ids = _tokens(size, size.batch, size.length, device)
    moments: dict[int, dict[str, Tensor]] = {}

    def prepare(watched: bool) -> Call:
        if watched and not hasattr(attune, "NanWatch"):
            raise Unavailable("this revision has no NanWatch")
        model = twin(stock)
        attune.patch(model, fuse_loss=True)
        # The rivals share weights and moments, so that neither has better-placed memory. A rate of 0 keeps them alike.
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
        for place, parameter in enumerate(model.parameters()):
            optimizer.state[parameter] = moments.setdefault(place, {})
        if watched:
            with tempfile.TemporaryDirectory() as folder:  # A sound step writes nothing.
                attune.NanWatch(model, optimizer, folder, save_weights="none").__enter__()

        def step() -> tuple[Tensor, torch.optim.Optimizer]:
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach(), optimizer

        return step

    def verify(result: tuple[Tensor, torch.optim.Optimizer]) -> dict[str, Any]:
        if not result[0].isfinite():
            raise Disagreement(f"the loss is {result[0].item()}")
        return {}

    def verify_watched(result: tuple[Tensor, torch.optim.Optimizer]) -> dict[str, Any]:
        optimizer = result[1]
        last = optimizer.param_groups[0]["params"][-1]
        last.grad = torch.full_like(last, torch.nan)
        with contextlib.suppress(attune.NonFiniteGradientError):
            optimizer.step()
            raise Disagreement("the watch let a NaN gradient through")
        optimizer.zero_grad()
        return verify(result)

    return {
        "unwatched": Rival("other", partial(prepare, False), verify),
        "watched": Rival("other", partial(prepare, True), verify_watched),
    }


_SMALL_BATCH = replace(SMOLLM2, batch=4)
CASES = (
    Case(
        "model",
        f"nan-watch Llama-{LARGE.layers}x{LARGE.hidden} B{LARGE.batch} T{LARGE.length}",
        "cuda",
        partial(optimizer_step, LARGE),
        timing={"min_rounds": 10, "max_rounds": 10},
    ),
    Case(
        "model",
        f"nan-watch SmolLM2-135M B{_SMALL_BATCH.batch} T{_SMALL_BATCH.length}",
        "cpu",
        partial(optimizer_step, _SMALL_BATCH),
        timing={"min_rounds": 5, "max_rounds": 5, "memory": False},
    ),
)
