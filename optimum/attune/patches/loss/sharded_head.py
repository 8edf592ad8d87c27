"""A head that FSDP2 shards: its weight is whole, and its gradient is reduced, only around a call of the head."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

_FSDP = "torch.distributed.fsdp"


def is_sharded_linear(head: Any) -> bool:
    """Whether this is a plain Linear under `fully_shard`, and under no other parallelism or hook."""
    bases = type(head).__bases__
    if bases[1:] != (nn.Linear,) or not bases[0].__module__.startswith(_FSDP) or "forward" in vars(type(head)):
        return False
    hooks = (*head._forward_pre_hooks.values(), *head._forward_hooks.values())
    if not all((getattr(hook, "__module__", None) or "").startswith(_FSDP) for hook in hooks):
        return False
    return _is_plain_when_gathered(head.weight)


def _is_plain_when_gathered(weight: Any) -> bool:
    if not hasattr(weight, "placements"):
        return type(weight) is nn.Parameter
    # FSDP's axis of the mesh follows those of replicas. Tensor parallelism would add one after it.
    *replicas, last = weight.placements
    return type(weight._local_tensor) is Tensor and last.is_shard() and all(it.is_replicate() for it in replicas)


def inside_hooks(head: nn.Module, hidden: Tensor, loss_of: Callable[[Tensor], Tensor]) -> Tensor:
    """Call the head with `loss_of` as its `forward`. The loss is taken before FSDP rounds it to its output dtype."""
    losses = []

    def forward(hidden: Tensor) -> Tensor:
        losses.append(loss_of(hidden))
        return losses[0]

    vars(head)["forward"] = forward
    try:
        head(hidden)
    finally:
        del vars(head)["forward"]
    return losses[0]
