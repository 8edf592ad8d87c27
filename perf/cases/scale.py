"""The study: ways to hold a constant in an attention layer, what each costs, and whether it survives DDP."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from optimum import attune

from .base import Call, Case, Rival, require_close

LAYERS, HEADS, HEAD_DIM, CACHED = 80, 4, 32, 64


class Layer(nn.Module):
    """Eager attention for one new token. `scale` and `mask` say how it holds those constants."""

    def __init__(self, scale: str, mask: str | None) -> None:
        super().__init__()
        self.clones_scale, self.clones_mask, self.masks = scale == "cloned buffer", mask == "cloned buffer", bool(mask)
        self.project = nn.Linear(HEADS * HEAD_DIM, HEADS * HEAD_DIM)
        self.norm_factor: Tensor | float
        if scale == "float":
            self.norm_factor = HEAD_DIM**-0.5
        elif scale == "CPU tensor":
            self.norm_factor = torch.tensor(HEAD_DIM**-0.5)  # A plain attribute, which `.to()` leaves where it is.
        else:
            self.register_buffer("norm_factor", torch.tensor(HEAD_DIM**-0.5), persistent=False)
        self.causal_mask: Tensor
        if mask:
            self.register_buffer("causal_mask", torch.ones(CACHED, CACHED, dtype=torch.bool).tril(), persistent=False)

    def forward(self, hidden: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        scale: Any = self.norm_factor
        scores = self.project(hidden).view(HEADS, 1, HEAD_DIM) @ keys * (scale.clone() if self.clones_scale else scale)
        if self.masks:
            visible = self.causal_mask[-1:]
            scores = torch.where(visible.clone() if self.clones_mask else visible, scores, -1e30)
        return hidden + (scores.softmax(-1) @ values).view_as(hidden)


class Stack(nn.Module):
    def __init__(self, scale: str, mask: str | None) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Layer(scale, mask) for _ in range(LAYERS))

    def forward(self, hidden: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        for layer in self.layers:
            hidden = layer(hidden, keys, values)
        return hidden


def _inputs(device: torch.device) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    shapes = ((1, HEADS * HEAD_DIM), (HEADS, HEAD_DIM, CACHED), (HEADS, CACHED, HEAD_DIM))
    return [(torch.randn(shape, generator=generator) / 4).to(device) for shape in shapes]


@contextlib.contextmanager
def _process_group_of_one() -> Iterator[None]:
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        distributed.destroy_process_group()


class _CountedWrites(nn.parallel.DistributedDataParallel):
    """DDP as up to torch 2.11, where autograd sees the broadcast as a write."""

    def _sync_buffers(self) -> None:
        super()._sync_buffers()
        torch.autograd.graph.increment_version(self.modules_buffers)


def _pair_survives(model: nn.Module) -> bool:
    inputs = _inputs(torch.device("cpu"))
    first = model(*inputs).sum()
    try:
        (first + model(*inputs).sum()).backward()
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        return False
    return True


def survival(model: nn.Module) -> dict[str, bool]:
    """Whether two forwards and one backward run.

    `survives_ddp` is under the installed torch's DDP. From torch 2.12 its broadcast hides from autograd, so
    `survives_rewrite` makes autograd see it on every version.
    """
    wrappers = {"survives_ddp": nn.parallel.DistributedDataParallel, "survives_rewrite": _CountedWrites}
    with _process_group_of_one():
        return {fact: _pair_survives(wrap(copy.deepcopy(model).cpu())) for fact, wrap in wrappers.items()}


def rivals(ways: dict[str, tuple[str, str | None]], device: torch.device) -> dict[str, Rival]:
    inputs = _inputs(device)
    expected = functools.cache(lambda: Stack("float", None).to(device)(*inputs).detach())

    def rival(scale: str, mask: str | None, patched: bool) -> Rival:
        @functools.cache
        def model() -> nn.Module:
            stack = Stack(scale, mask).to(device)
            if patched:
                attune.patch(stack)
            return stack

        def prepare() -> Call:
            return torch.no_grad()(partial(model(), *inputs))

        def verify(out: Tensor) -> dict[str, Any]:
            return {**require_close([out], [expected()], 1e-4), **survival(model())}

        return Rival("ours" if patched else "other", prepare, verify)

    return {name: rival(*way, patched=name == "patched buffer") for name, way in ways.items()}


SCALES: dict[str, tuple[str, str | None]] = {
    "float": ("float", None),
    "buffer": ("buffer", None),
    "cloned buffer": ("cloned buffer", None),
    "CPU tensor": ("CPU tensor", None),
    "float again": ("float", None),
    "patched buffer": ("buffer", None),
}
MASKS: dict[str, tuple[str, str | None]] = {
    "buffer": ("float", "buffer"),
    "cloned buffer": ("float", "cloned buffer"),
    "buffer again": ("float", "buffer"),
    "patched buffer": ("float", "buffer"),
}
_TIMING = {"min_rounds": 120, "max_rounds": 120, "sample_seconds": 0.001, "memory": False}
CASES = tuple(
    Case("study", f"{constant} held by {LAYERS} layers", None, partial(rivals, ways), timing=_TIMING)
    for constant, ways in (("scale", SCALES), ("causal mask", MASKS))
)
