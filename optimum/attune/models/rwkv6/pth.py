"""BlinkDL's `.pth` files: a flat dictionary of tensors under shorter names, with no config."""

import os
import pickle
import re
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from ..recurrent.loading import Tensors

_HUB_NAMES = {"emb": "embeddings", "ln0": "pre_ln", "att": "attention", "ffn": "feed_forward"}
_BLOCK = re.compile(r"blocks\.(\d+)\.")


def is_pth(path: object) -> bool:
    return isinstance(path, (str, os.PathLike)) and os.fspath(path).lower().endswith(".pth") and not os.path.isdir(path)


def read_pth(path: str | os.PathLike[str]) -> tuple[dict[str, Any], Tensors]:
    """The config's fields, and the tensors under their Hub names. No code in the file runs."""
    if not os.path.isfile(path):
        raise FileNotFoundError(f"{path} is not a file; a .pth checkpoint must be downloaded first")
    try:
        # Mapped weights would stay tied to the file, and saving over it would destroy both.
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=False)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or holds objects other than tensors, which are not unpickled") from error
    if not isinstance(stored, dict) or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in stored.items()):
        raise ValueError(f"{path} is not a flat dictionary of tensors")
    if stored and all(name.endswith("time_state") for name in stored):
        raise ValueError(f"{path} holds only a tuned state: load the model it belongs to, and pass this as its state")
    if not any("time_maa" in name for name in stored):
        raise ValueError(f"{path} is not an RWKV-6 checkpoint: it has no time_maa tensors")
    return _config_fields(stored, path), {_hub_name(name): tensor for name, tensor in stored.items()}


def usual_size(stored: Tensors, axes: dict[str, int]) -> int | None:
    """The size that most tensors have on an axis, given by the ends of their names. A misshapen one is outvoted."""
    sizes = Counter(
        tensor.shape[axis]
        for name, tensor in stored.items()
        for ending, axis in axes.items()
        if name.endswith(ending) and tensor.dim() > axis
    )
    return max(sizes, key=sizes.__getitem__, default=None)


def _config_fields(stored: Tensors, path: object) -> dict[str, Any]:
    fields: dict[str, Any] = {"num_hidden_layers": len({block[1] for name in stored if (block := _BLOCK.match(name))})}
    for field, axes in {
        "vocab_size": {"emb.weight": 0, "head.weight": 0},
        "hidden_size": {"emb.weight": 1, "ln1.weight": 0, "ln2.weight": 0},
        "head_size": {"att.time_faaaa": 1},
        "intermediate_size": {"ffn.key.weight": 0, "ffn.value.weight": 1},
    }.items():
        fields[field] = usual_size(stored, axes)
        if fields[field] is None:
            raise ValueError(f"{path} has no usable {' or '.join(axes)}")
    # After a gap in the numbering, one layer too few would load unnoticed.
    if gaps := [index for index in range(fields["num_hidden_layers"]) if f"blocks.{index}.ln1.weight" not in stored]:
        raise ValueError(f"{path} is missing blocks.{gaps[0]}.ln1.weight")
    return fields


def _hub_name(name: str) -> str:
    renamed = ".".join(_HUB_NAMES.get(part, part) for part in name.split("."))
    return renamed if name.startswith("head.") else f"rwkv.{renamed}"
