import errno
import shutil
from pathlib import Path

import pytest
import safetensors
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from optimum import attune
from optimum.attune.diagnostics.watch import files, stop

from .models import Net, batch, copy_of, origin, sgd, stopped

GATE = ("gate", "exp")
VERSION_1 = Path(__file__).parent / "version_1"


@pytest.fixture
def path(tmp_path):
    return stopped(Net(), tmp_path, [batch(100.0)]).path


def weights_of(path):
    return path.with_name(f"{path.stem}-weights.safetensors")


def test_a_version_1_file_still_replays():
    """Never write it again. Its two forwards ran under bf16 autocast with dropout, and a saved weight overflows."""
    (path,) = VERSION_1.glob("step-1-????????.safetensors")
    model, dtypes = Net(dropout=0.5).eval(), []
    model.last.register_forward_hook(lambda module, inputs, output: dtypes.append((output.dtype, module.training)))
    assert origin(attune.replay(model, path)) == ("root", "pow")
    assert dtypes == [(torch.bfloat16, True)] * 2
    assert attune.replay(model, path, load_weights=False) is None


@pytest.mark.parametrize(
    ("choice", "names"), [("all", {"first", "last", "norm"}), ("trainable", {"last"}), ("none", None)]
)
def test_which_weights_are_saved(tmp_path, choice, names):
    model = Net()
    model.first.requires_grad_(False)
    model.norm = nn.BatchNorm1d(2, affine=False)
    path = stopped(model, tmp_path, [batch(100.0)], save_weights=choice).path
    saved = load_file(weights_of(path)) if weights_of(path).exists() else None
    assert (saved and {name.split(".")[0] for name in saved}) == names
    assert all(torch.equal(weight, model.state_dict()[name]) for name, weight in (saved or {}).items())
    assert origin(attune.replay(model, path)) == GATE


def test_weights_that_share_memory_are_saved(tmp_path):
    model, memory = Net(), torch.randn(8)
    model.first.bias, model.last.weight = nn.Parameter(memory[:4]), nn.Parameter(memory[4:][None])
    model.register_buffer("table", memory.clone())
    model.gate.register_buffer("table", model.table)
    saved = load_file(weights_of(stopped(model, tmp_path, [batch(100.0)]).path))
    assert all(torch.equal(saved[name], weight) for name, weight in model.state_dict().items())


def test_a_model_in_another_dtype_takes_the_saved_one_for_the_replay(path):
    model = Net().bfloat16()
    before = copy_of(model.parameters())
    assert origin(attune.replay(model, path)) == GATE
    assert all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(model.parameters(), before, strict=True))


def test_a_mended_model_gives_no_finding(path):
    model = Net()
    model.gate.forward = lambda x, strength: x * torch.sigmoid(strength)
    with torch.no_grad():
        assert attune.replay(model, str(path)) is None
        assert origin(attune.replay(Net(), str(path))) == GATE


def test_another_model_is_refused(path):
    with pytest.raises(ValueError, match=r"another model: this Linear has no 'first\.weight'"):
        attune.replay(nn.Linear(1, 1), path)
    with pytest.raises(ValueError, match=r"has shape \[4\] in the file and \[5\] here"):
        attune.replay(Net(width=5), path)
    model = Net()
    model.last = nn.Linear(4, 2)
    with pytest.raises(ValueError, match=r"returns no 'output' of shape \[5, 1\]"):
        attune.replay(model, path, load_weights=False)


@pytest.mark.parametrize("which", [Path, weights_of])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-3],
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data.replace(b'"F32"', b'"I32"', 1),
        lambda data: data.replace(b'"body":"{', b'"body":"[', 1),
    ],
)
def test_a_damaged_file_is_refused(path, which, damage):
    which(path).write_bytes(damage(which(path).read_bytes()))
    with pytest.raises(ValueError, match=f"{which(path).name}' is damaged"):
        attune.replay(Net(), path)


def test_a_newer_file_is_refused(path, tmp_path):
    with safetensors.safe_open(path, "pt") as file:
        save_file(load_file(path), tmp_path / "newer", {**file.metadata(), "version": "2"})
    with pytest.raises(ValueError, match=r"version '2'.*upgrade"):
        attune.replay(Net(), tmp_path / "newer")


def test_other_files_are_refused(path, tmp_path):
    save_file(Net().state_dict(), tmp_path / "model.safetensors")
    torch.save(Net().state_dict(), tmp_path / "model.pt")
    for other, error, cause in (
        (tmp_path / "model.safetensors", ValueError, "not written by the NaN watch"),
        (tmp_path / "model.pt", ValueError, "not a safetensors file"),
        (weights_of(path), ValueError, "pass the step's own file"),
        (tmp_path, FileNotFoundError, "no replay file"),
    ):
        with pytest.raises(error, match=cause):
            attune.replay(Net(), other)


def test_an_existing_file_is_never_overwritten(tmp_path, monkeypatch):
    assert len({stopped(Net(), tmp_path, [batch(100.0)]).path for _ in range(2)}) == 2
    monkeypatch.setattr(stop.secrets, "token_hex", lambda size: "same")
    stopped(Net(), tmp_path, [batch(100.0)])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    error = stopped(Net(), tmp_path, [batch(100.0)])
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert (error.path, origin(error.finding)) == (None, GATE)


def test_a_bad_folder_is_refused_at_the_start(tmp_path, monkeypatch):
    model = Net()
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="cannot write to"):
        attune.NanWatch(model, sgd(model), tmp_path / "file").__enter__()
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: shutil._ntuple_diskusage(100, 90, 10))
    with pytest.raises(OSError, match="is free; pass another folder, or save_weights"):
        attune.NanWatch(model, sgd(model), tmp_path).__enter__()
    assert not model._forward_hooks
    assert stopped(model, tmp_path, [batch(100.0)], save_weights="none").path.exists()


@pytest.mark.parametrize("files_that_fit", [0, 1])
def test_a_disk_that_fills_up_loses_no_diagnosis_and_leaves_no_part_of_a_file(tmp_path, monkeypatch, files_that_fit):
    def fill(tensors, path, metadata):
        save_file(tensors, path, metadata)
        if len(list(tmp_path.iterdir())) > files_that_fit:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(files, "save_file", fill)
    error = stopped(Net(), tmp_path, [batch(100.0)])
    assert origin(error.finding) == GATE
    assert "not saved: OSError: [Errno 28] No space left" in str(error)
    assert list(tmp_path.iterdir()) == [error.path] * files_that_fit
    if files_that_fit:
        with pytest.raises(FileNotFoundError, match="or pass load_weights=False"):
            attune.replay(Net(), error.path)
        assert origin(attune.replay(Net(), error.path, load_weights=False)) == GATE
