"""The replay files: safetensors, with a format, a version, a JSON body and a checksum as metadata."""

import json
import os
import shutil
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

VERSION = 1
STEP, WEIGHTS = "optimum-attune step", "optimum-attune weights"


def require_room(folder: Path, size: int) -> None:
    """Make the folder, and raise OSError unless `size` bytes can be written to it."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
        trial.write(b"\0")
    if (free := shutil.disk_usage(folder).free) < size:
        raise OSError(
            f"the weights take {size / 1e6:,.1f} MB and {free / 1e6:,.1f} MB is free; "
            'pass another folder, or save_weights="trainable" or "none"'
        )


def write(path: Path, kind: str, body: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Write all of it or nothing, and never over another file."""
    tensors = {key: tensor.detach().cpu().resolve_conj().contiguous() for key, tensor in tensors.items()}
    text = json.dumps(body)
    metadata = {"format": kind, "version": str(VERSION), "body": text, "crc32": _checksum(text, tensors)}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(exist_ok=False)
    try:
        save_file(tensors, path, metadata)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def read(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no replay file at {os.fspath(path)!r}")
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            _require_known(path, metadata, kind)
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (it is not a dict)
    except SafetensorError as error:
        raise ValueError(f"{os.fspath(path)!r} is damaged, or is not a safetensors file: {error}") from None
    text = metadata.get("body", "")
    if metadata.get("crc32") != _checksum(text, tensors):
        raise ValueError(f"{os.fspath(path)!r} is damaged: its checksum does not match its contents")
    return json.loads(text), tensors


def _require_known(path: Path, metadata: dict[str, str], kind: str) -> None:
    found, version = metadata.get("format"), metadata.get("version", "")
    if (kind, found) == (STEP, WEIGHTS):
        raise ValueError(f"{os.fspath(path)!r} holds a step's weights: pass the step's own file, which lies beside it")
    if found != kind:
        raise ValueError(f"{os.fspath(path)!r} was not written by the NaN watch")
    if version != str(VERSION):
        raise ValueError(
            f"{os.fspath(path)!r} has format version {version!r}, and this release reads version {VERSION}: "
            "upgrade optimum-attune"
        )


def _checksum(text: str, tensors: dict[str, Tensor]) -> str:
    total = zlib.crc32(text.encode())
    for key, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{key} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        if tensor.numel():
            flat = tensor.as_strided((tensor.numel(),), (1,))
            total = zlib.crc32(flat.view(torch.uint8).numpy().data, total)
    return f"{total:08x}"
