"""Whether gradients are finite."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from ..tracing import local


def norm_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@torch.no_grad()
def suspicion(parameters: Iterable[Tensor], device: torch.device) -> Tensor:
    """True, on `device`, if a gradient is not finite, or so large that its norm is not. One pass, and no host read."""
    groups = defaultdict(list)
    for parameter in parameters:
        if (gradient := _local_gradient(parameter)) is not None:
            groups[gradient.device, gradient.dtype].append(gradient)
    total = torch.zeros((), device=device)
    for (_, dtype), gradients in groups.items():
        # Asking for another dtype makes a CPU copy each gradient, and only float16 lacks the range.
        norms = torch._foreach_norm(gradients, 2, dtype=torch.float32 if dtype == torch.float16 else None)
        total = total + torch.stack(norms).sum().to(device)
    return ~total.isfinite()


def has_non_finite_gradient(parameter: Tensor) -> bool:
    gradient = _local_gradient(parameter)
    return gradient is not None and not bool(gradient.isfinite().all())


def _local_gradient(parameter: Tensor) -> Tensor | None:
    if (gradient := parameter.grad) is None:
        return None
    gradient = local(gradient)
    return gradient if gradient.numel() else None
