"""A bridge that is missing or broken is a reason, and stops nothing else."""

import sys
import types

import pytest
import torch

from optimum.attune import BackendError, ops
from optimum.attune.backends import registry
from optimum.attune.backends.hpu import bridge
from optimum.attune.benchmarking.inventory import present_devices

pytestmark = pytest.mark.skipif(bridge.is_installed(), reason="there is a bridge")


@pytest.fixture(autouse=True)
def _forget(monkeypatch):
    monkeypatch.setattr(registry, "_choices", {})
    bridge.find.cache_clear()
    yield
    bridge.find.cache_clear()


def refusal():
    q = torch.ones(1, 3, 1, 4)
    assert torch.equal(ops.attention(q, q, q), q)
    assert "hpu" not in [device.type for device in present_devices()]
    with pytest.raises(BackendError) as caught:
        ops.attention(q, q, q, backend="hpu")
    return str(caught.value)


def test_a_missing_bridge():
    assert "habana_frameworks is not installed" in refusal()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("assert False, 'built for torch 2.4\\nbut found 2.13'", "AssertionError: built for torch 2.4 but found 2.13"),
        ("raise OSError('libSynapse.so: cannot open')", "OSError: libSynapse.so: cannot open"),
        ("import sys; sys.exit('no driver')", "no driver"),
        ("import os; os.write(2, b'synStatus 26'); os.kill(os.getpid(), 9)", "synStatus 26 (killed by signal 9)"),
        ("import time; time.sleep(60)", "took more than 1 seconds"),
    ],
    ids=["mismatched", "no library", "exits", "crashes", "hangs"],
)
def test_a_broken_bridge_is_quoted_and_never_imported(source, words, tmp_path, monkeypatch):
    (package := tmp_path / "habana_frameworks").mkdir()
    (package / "__init__.py").touch()
    (package / "torch.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    if "sleep" in source:
        monkeypatch.setattr(bridge, "TRIAL_SECONDS", 1)
    assert words in refusal()
    assert "habana_frameworks" not in sys.modules


def loaded_bridge(monkeypatch, **hpu):
    """One that has no FusedSDPA, and whose mode is not what the variable says."""
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "0")
    monkeypatch.setattr(torch, "hpu", types.SimpleNamespace(**hpu), raising=False)
    modules = {
        "": {},
        ".torch": {},
        ".torch.core": {"mark_step": print},
        ".torch.utils.internal": {"is_lazy": lambda: 1},
    }
    for name, fields in modules.items():
        monkeypatch.setitem(sys.modules, f"habana_frameworks{name}", types.SimpleNamespace(**fields))


def test_a_bridge_without_a_card(monkeypatch):
    loaded_bridge(monkeypatch, is_available=lambda: False)
    assert "finds no Gaudi card" in refusal()


def test_a_bridge_that_raises_when_asked(monkeypatch):
    loaded_bridge(monkeypatch, is_available=lambda: sys.exit("device busy"))
    assert "SystemExit: device busy" in refusal()


@pytest.mark.parametrize(("card", "words"), [("GAUDI", "first-generation"), ("GAUDI2", "FusedSDPA failed to load")])
def test_without_fused_attention_the_recurrences_remain(card, words, monkeypatch):
    loaded_bridge(monkeypatch, is_available=lambda: True, get_device_name=lambda: card)
    attention, gsa = (
        registry.verdict("hpu", registry.Call(name, torch.device("hpu"), torch.bfloat16, 64, 64)).reasons
        for name in ("attention", "gsa")
    )
    assert (words in attention[0], gsa) == (True, [])
    assert bridge.find().is_lazy
