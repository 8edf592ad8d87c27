"""What a recurrence's launchers need to know about a call."""

from collections.abc import Sequence

from torch import Tensor

from ...kernels.recurrence import Recurrence
from ..launching import ceil_div


def boundaries(call: Recurrence) -> Tensor | None:
    return None if call.cu_seqlens is None else call.cu_seqlens.contiguous()


def slot_count(call: Recurrence, block: int) -> int:
    """The slots that `slots.find_slot` tells apart."""
    batch, tokens = call.inputs[0].shape[:2]
    return batch * ceil_div(tokens, block) if call.cu_seqlens is None else tokens // block + call.sequences


def kept_slots(call: Recurrence, block: int) -> int:
    """The length of a kept tensor: one to spare, since torch.compile makes a graph of its own for a size of 1."""
    return slot_count(call, block) + 1


def is_step(call: Recurrence) -> bool:
    """Whether the call decodes: one token for each row, and no backward pass."""
    return call.inputs[0].shape[1] == 1 and call.cu_seqlens is None and not call.trains


def only(tensors: Sequence[Tensor]) -> Tensor | None:
    return tensors[0] if tensors else None
