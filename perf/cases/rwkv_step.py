"""A whole training step of transformers' RWKV-4 with random weights: stock against patched."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optimum import attune

from .base import MODEL_ROUNDS, Call, Case, Rival, require_close


@dataclass(frozen=True)
class Size:
    """The defaults are those of the 169M model. Stock loops over tokens in Python, which limits the length."""

    batch: int
    length: int
    autocast: bool  # to bfloat16, over float32 weights
    layers: int = 12
    hidden: int = 768
    vocabulary: int = 50_277


@torch.no_grad()
def _model(size: Size, device: torch.device) -> Any:
    """transformers' orthogonal initialisation would take longer than the case, so the weights are drawn here."""
    import transformers

    config = transformers.RwkvConfig(num_hidden_layers=size.layers, hidden_size=size.hidden, vocab_size=size.vocabulary)
    with torch.device("meta"):
        model = transformers.RwkvForCausalLM(config)
    torch.manual_seed(0)
    for name, weight in model.to_empty(device=device).named_parameters():
        if weight.dim() == 2:
            weight.normal_(std=weight.shape[1] ** -0.5)
        elif "time_" in name:
            weight.uniform_(*((-5, 3) if name.endswith("decay") else (0, 1)))
        else:
            weight.fill_(name.endswith("weight"))
    return model.train()


class _Training:
    """Each call is forward, backward and AdamW. It returns the first step's results, which all rivals share."""

    def __init__(self, model: Any, ids: Tensor, autocast: bool) -> None:
        self.model, self.ids, self.autocast = model, ids, autocast
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
        self.first: list[Tensor] = []

    def __call__(self) -> list[Tensor]:
        with torch.autocast(self.ids.device.type, torch.bfloat16, enabled=self.autocast):
            loss = self.model(self.ids, labels=self.ids, use_cache=False).loss
        loss.backward()
        if not self.first:
            layer = self.model.rwkv.blocks[0].attention  # Its gradients depend on every later layer's.
            watched = (layer.time_decay, layer.time_first, layer.key.weight, layer.value.weight)
            self.first = [loss.detach(), *(weight.grad for weight in watched)]
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self.first


def training_step(size: Size, device: torch.device) -> dict[str, Rival]:
    model = _model(size, device)
    ids = torch.randint(size.vocabulary, (size.batch, size.length), device=device)
    stock = _Training(model, ids, size.autocast)
    twin = copy.deepcopy(model)

    def patched() -> Call:
        attune.patch(twin)
        return _Training(twin, ids, size.autocast)

    def verify(results: list[Tensor]) -> dict[str, Any]:
        return require_close(results, stock.first or stock(), 0.1 if size.autocast else 1e-3)

    return {"stock": Rival("peer", lambda: stock, verify), "patched": Rival("ours", patched, verify)}


def _case(device_type: str, size: Size) -> Case:
    title = f"training-step RWKV4-169M B{size.batch} T{size.length}"
    # On the CPU, tracing the memory of stock's loop would take minutes.
    timing = {"min_rounds": MODEL_ROUNDS, "max_rounds": MODEL_ROUNDS, "memory": device_type == "cuda"}
    return Case("model", title, device_type, partial(training_step, size), timing=timing)


CASES = (_case("cuda", Size(16, 256, autocast=True)), _case("cpu", Size(1, 256, autocast=False)))
