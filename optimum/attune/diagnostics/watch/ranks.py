"""The processes that must stop together."""

import json
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .wrappers import layers_of


class Ranks:
    """DDP's process group, else all processes, else this one. Every rank must make the same calls."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.count, self.rank, self.device = 1, 0, device
        if dist.is_available() and dist.is_initialized():
            groups = (layer.process_group for layer in layers_of(model) if isinstance(layer, DistributedDataParallel))
            self._group = next(groups, None)
            self.count, self.rank = dist.get_world_size(self._group), dist.get_rank(self._group)
            group: Any = self._group or dist.group.WORLD
            served = [kind.type for kind in group._device_types]
            if device.type not in served:  # The parameters are offloaded.
                self.device = torch.device(served[0])

    def any(self, flag: Tensor | bool) -> bool:
        if self.count > 1:
            flag = torch.as_tensor(flag, dtype=torch.int32, device=self.device)
            dist.all_reduce(flag, dist.ReduceOp.MAX, self._group)
        return bool(flag)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value. It travels as JSON, where torch's own function would pickle it."""
        if self.count == 1:
            return [value]
        text = json.dumps(value).encode()
        size = torch.tensor(len(text), device=self.device)
        dist.all_reduce(size, dist.ReduceOp.MAX, self._group)
        mine = torch.tensor(list(text.ljust(int(size))), dtype=torch.uint8, device=self.device)
        everyone = [torch.empty_like(mine) for _ in range(self.count)]
        dist.all_gather(everyone, mine, self._group)
        return [json.loads(bytes(part.tolist())) for part in everyone]
