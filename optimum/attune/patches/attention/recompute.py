"""Lets a checkpointed layer recompute as its forward ran, after the blocks that were open then have closed."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from ... import _compat
from ...backends.registry import requested_name
from ...runtime.mask import Mask
from ..foreign import operations_are_watched


class Request(NamedTuple):
    """What the code around a layer asks of its attention."""

    backend: str | None
    weights: bool
    is_replay: bool
    is_watched: (
        bool  # A torch mode is open. It must see each operation, and a recomputation must save the same tensors.
    )


# A mask belongs to one forward pass, so it tells several passes apart. Without one, the module's last pass counts.
_last_requests: WeakKeyDictionary[nn.Module, Request] = WeakKeyDictionary()


def weights_are_collected() -> bool:
    """Whether transformers' hooks expect attention weights. Not every model passes `output_attentions` down."""
    collected = _compat.collected_outputs()
    return bool(collected) and any(name.endswith("attentions") for name in collected)


def request_for(module: nn.Module, mask: object) -> Request:
    if _compat.current_graph_task_id() != -1:
        earlier = mask.request if isinstance(mask, Mask) else None
        if (earlier := earlier or _last_requests.get(module)) is not None:
            return earlier._replace(is_replay=True)
    is_watched = operations_are_watched()
    request = _last_requests[module] = Request(requested_name(), weights_are_collected(), False, is_watched)
    if isinstance(mask, Mask):
        mask.request = request
    return request
