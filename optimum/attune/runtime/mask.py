"""The mask that a patched model hands from layer to layer."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..ops._attention import SharedMask, visible_keys
from .sharing import Sharing


def additive(mask: Tensor, dtype: torch.dtype, hidden: float = -math.inf) -> Tensor:
    """A bool mask as a bias; any other as it is."""
    if mask.dtype != torch.bool:
        return mask
    return torch.where(mask, torch.zeros((), dtype=dtype, device=mask.device), hidden)


class Mask:
    """Padding, causality, a window and documents, as `ops.attention` takes them.

    To a model that uses it as a tensor it is the additive `[B, 1, Tq, Tk]` mask of eager attention, built on first
    use. Every model accepts that one, so a model that edits its mask, or never calls the interface, stays right.
    """

    ndim = 4
    requires_grad = False

    def __init__(
        self,
        shape: tuple[int, int, int, int],
        dtype: torch.dtype,
        device: torch.device,
        *,
        key_count: int,
        key_mask: Tensor | None = None,
        causal: bool = False,
        window: int | None = None,
        cu_seqlens: Tensor | None = None,
        yields_to_layer: bool = False,
        may_blind: bool = True,
        bias: Tensor | None = None,
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.key_count = key_count  # the keys after these are a static cache's empty slots
        self.key_mask = key_mask  # [B, key_count]
        self.causal = causal
        self.window = window
        self.cu_seqlens = cu_seqlens  # over the batch's rows laid end to end
        self.yields_to_layer = yields_to_layer  # without padding, sdpa would be given None in its place
        self.bias = bias  # Any other pattern, in place of the fields above: 0 or -inf.
        # False if each query is known to see some key
        self.may_blind = may_blind and (key_mask is not None or bias is not None)
        self.shared: tuple[Sharing, Mask] | None = None  # with the mask of the whole sequences, in place of the above
        self.ring: Any = None  # in a recorded decoding step, the `Ring` whose slots the keys lie in
        self.built: Tensor | None = None
        self.request: Any = None  # what the forward pass asked for, should a checkpointed layer recompute
        self.plans: dict[Any, Any] | None = None  # its batch's
        self.step: Any = None  # how the last layer ran its attention, for the next one
        self.passes: Any = None  # the same for a layer that is one autograd node
        self._for_backend: SharedMask | None = None

    def for_backend(self) -> SharedMask | None:
        """Where a backend keeps its own form of this mask. Documents lie in the batch's rows, laid end to end."""
        rows = 1 if self.cu_seqlens is None else self.shape[0]
        if torch.compiler.is_compiling() or self.shape[2] == 1:  # A step's mask may be written for the next token.
            return None if rows == 1 else SharedMask(rows)
        self._for_backend = self._for_backend or SharedMask(rows)
        return self._for_backend

    def as_tensor(self, for_writing: bool = False) -> Tensor:
        if self.built is not None:
            return self.built
        batch, _, q_len, k_len = self.shape
        visible = visible_keys(q_len, self.key_count, self.causal, self.window, self.key_mask, None, self.device)
        visible = visible if self.bias is None else self.bias == 0
        if self.shared is not None:
            sharing, whole = self.shared
            seen = (whole.as_tensor()[:, :, sharing.firsts] == 0).float()
            visible = seen.new_zeros(self.shape).index_add_(3, sharing.sources, seen) > 0
        if self.cu_seqlens is not None:
            tokens = torch.arange(batch * q_len, device=self.device, dtype=self.cu_seqlens.dtype)
            document = torch.searchsorted(self.cu_seqlens, tokens, right=True).view(batch, 1, q_len, 1)
            visible = visible & (document == document.transpose(2, 3))
        visible = torch.nn.functional.pad(visible, (0, k_len - self.key_count)).expand(self.shape)
        tensor = additive(visible, self.dtype, torch.finfo(self.dtype).min)
        # torch.compile refuses a side effect inside a checkpointed layer, and merges the repeats by itself.
        if for_writing or not torch.compiler.is_compiling():
            self.built = tensor
        return tensor

    def blind_queries(self) -> Tensor:
        """Bool `[B, Tq, 1, 1]`: those that see no key. It needs a `key_mask` or a `bias`."""
        batch, _, q_len, _ = self.shape
        if self.bias is not None:
            return (self.bias != 0).all(-1).transpose(1, 2)[..., None]
        if self.cu_seqlens is not None or self.window is not None:
            return (self.as_tensor() != 0).all(-1).transpose(1, 2)[..., None]
        if not self.causal:
            return ~self.key_mask.any(1).view(batch, 1, 1, 1)  # type: ignore[union-attr]
        seen = self.key_mask.cumsum(1)[:, self.key_count - q_len :]  # type: ignore[union-attr]
        return (seen == 0).view(batch, q_len, 1, 1)

    def may_be_edited(self) -> bool:
        built = self.built
        return built is not None and (torch.compiler.is_compiling() or built.is_inference() or built._version > 0)

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> "Mask":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "Mask | Tensor":
        """A move to a device, as `device_map` hooks make before each layer, keeps the structure."""
        target = args[0] if args else kwargs.get("device")
        only_moves = len(args) <= 1 and "dtype" not in kwargs and isinstance(target, (str, int, torch.device))
        if not only_moves or self.may_be_edited():
            return self.as_tensor().to(*args, **kwargs)
        return self.on(torch.device(target))  # type: ignore[arg-type]

    def on(self, device: torch.device) -> "Mask":
        if device == self.device:
            return self
        moved = Mask(
            self.shape,
            self.dtype,
            device,
            key_count=self.key_count,
            key_mask=None if self.key_mask is None else self.key_mask.to(device),
            causal=self.causal,
            window=self.window,
            cu_seqlens=None if self.cu_seqlens is None else self.cu_seqlens.to(device),
            yields_to_layer=self.yields_to_layer,
            may_blind=self.may_blind,
            bias=None if self.bias is None else self.bias.to(device),
        )
        moved.shared = self.shared and (self.shared[0].to(device), self.shared[1].on(device))
        return moved

    def __getattr__(self, name: str) -> Any:
        # Libraries probe their arguments with hasattr, which must not build the tensor.
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.as_tensor(for_writing=name.endswith("_")), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Mask, Mask.as_tensor, (args, kwargs or {}))
        return func(*args, **kwargs)


def _tensor_operator(name: str, writes: bool) -> Callable[..., Any]:
    def operator(mask: Mask, *others: Any) -> Any:
        return getattr(mask.as_tensor(writes), name)(*others)

    return operator


_READS = "add radd sub rsub mul rmul truediv neg abs invert and or eq ne lt le gt ge getitem len bool"
_WRITES = "iadd isub imul itruediv setitem"
for _name in (_READS + " " + _WRITES).split():
    setattr(Mask, f"__{_name}__", _tensor_operator(f"__{_name}__", _name in _WRITES.split()))
