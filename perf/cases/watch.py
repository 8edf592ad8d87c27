"""What the NaN watch costs: a whole optimizer step of a patched Llama, unwatched against watched."""

import contextlib
import tempfile
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optimum import attune

from .base import MODEL_ROUNDS, Call, Case, Disagreement, Rival, Unavailable
from .model_peers import twin
from .models import LARGE, SMOLLM2, Size, _tokens, llama

Result = tuple[Tensor, torch.optim.Optimizer]


class _Idle(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> Any:
        """Changes nothing."""


def _watch(model: Any, optimizer: torch.optim.Optimizer) -> None:
    if not hasattr(attune, "NanWatch"):
        raise Unavailable("this revision has no NanWatch")
    with tempfile.TemporaryDirectory() as folder:  # A sound step writes nothing.
        attune.NanWatch(model, optimizer, folder, save_weights="none").__enter__()


def _verify(result: Result) -> dict[str, Any]:
    if not result[0].isfinite():
        raise Disagreement(f"the loss is {result[0].item()}")
    return {}


def _verify_watched(result: Result) -> dict[str, Any]:
    optimizer = result[1]
    last = optimizer.param_groups[0]["params"][-1]
    sound, last.grad = last.grad, torch.full_like(last, torch.nan)
    with contextlib.suppress(attune.NonFiniteGradientError):
        optimizer.step()
        raise Disagreement("the watch let a NaN gradient through")
    last.grad = sound
    return _verify(result)


def optimizer_step(size: Size, device: torch.device) -> dict[str, Rival]:
    """The quickest step that the project offers, which makes the watch's share the largest."""
    stock = llama("CausalLM", size, device).train()
    ids = _tokens(size, size.batch, size.length, device)
    moments: dict[int, dict[str, Tensor]] = {}

    def whole(watched: bool) -> Call:
        model = twin(stock)
        attune.patch(model, fuse_loss=True)
        # The rivals share weights and moments, so that neither has better-placed memory. A rate of 0 keeps them alike.
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
        for place, parameter in enumerate(model.parameters()):
            optimizer.state[parameter] = moments.setdefault(place, {})
        if watched:
            _watch(model, optimizer)

        def step() -> Result:
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach(), optimizer

        return step

    def watch_alone() -> Call:
        """Its recording and its check, around no arithmetic. Two whole steps differ by more than this in noise."""
        model = twin(stock)
        model.forward = lambda *args, **kwargs: torch.zeros((), device=device, requires_grad=True)
        for parameter in model.parameters():
            parameter.grad = parameter.detach()
        optimizer = _Idle(model.parameters(), {})
        _watch(model, optimizer)

        def step() -> Result:
            loss = model(ids, labels=ids, use_cache=False)
            loss.backward()
            optimizer.step()
            return loss.detach(), optimizer

        return step

    return {
        "unwatched": Rival("other", partial(whole, False), _verify),
        "watched": Rival("other", partial(whole, True), _verify_watched),
        "the watch alone": Rival("other", watch_alone, _verify_watched),
    }


_SMALL_BATCH = replace(SMOLLM2, batch=4)
CASES = (
    Case(
        "model",
        f"nan-watch Llama-{LARGE.layers}x{LARGE.hidden} B{LARGE.batch} T{LARGE.length}",
        "cuda",
        partial(optimizer_step, LARGE),
        timing={"min_rounds": MODEL_ROUNDS, "max_rounds": MODEL_ROUNDS},
    ),
    Case(
        "model",
        f"nan-watch SmolLM2-135M B{_SMALL_BATCH.batch} T{_SMALL_BATCH.length}",
        "cpu",
        partial(optimizer_step, _SMALL_BATCH),
        timing={"min_rounds": MODEL_ROUNDS, "max_rounds": MODEL_ROUNDS, "memory": False},
    ),
)
