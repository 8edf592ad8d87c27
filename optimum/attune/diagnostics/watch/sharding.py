"""Keeps a replay's non-finite gradients on their own rank: FSDP's reduction would hide where they began."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..tracing import local


@contextlib.contextmanager
def faults_kept_local(model: nn.Module) -> Iterator[None]:
    """The ranks reduce zeros. Afterwards one local gradient holds the largest value that this rank computed."""
    known = set(model.parameters())
    peaks: list[Tensor] = []

    def hold_back(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or not local(gradient).numel():
            return None
        peaks.append(local(gradient).abs().amax().float())
        return torch.zeros_like(gradient)

    def on_gathered(module: nn.Module, args: object) -> None:
        for parameter in module.parameters():
            if parameter.requires_grad and parameter not in known:
                known.add(parameter)
                stack.enter_context(parameter.register_hook(hold_back))

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if hasattr(module, "_get_fsdp_state"):
                stack.enter_context(module.register_forward_pre_hook(on_gathered))
        yield
    if peaks:
        shards = (local(parameter.grad) for parameter in model.parameters() if parameter.grad is not None)
        if (shard := next((it for it in shards if it.numel()), None)) is not None:
            shard.copy_(torch.stack(peaks).amax())
