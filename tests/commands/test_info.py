import json

import torch

from optimum import attune
from optimum.attune.commands.info import USES


def cpu_calls(cli):
    outcome = cli("info", "--json")
    assert outcome.code == 0
    return {call["use"]: call for call in json.loads(outcome.out)["devices"][-1]["calls"]}


def why_not(call):
    return {other["backend"]: other["why_not"] for other in call["others"]}


def test_json_gives_versions_and_the_best_device_first(cli, device):
    facts = json.loads(cli("info", "--json").out)
    assert (facts["format"], facts["version"]) == ("attune-info", 1)
    assert torch.__version__.startswith(facts["versions"]["torch"])
    assert torch.device(facts["devices"][0]["device"]).type == device.type
    assert facts["devices"][-1]["device"] == "cpu"


def test_every_operation_is_shown():
    assert {use.operation for use in USES} == set(attune.ops.__all__)


def test_a_use_names_one_call(cli):
    calls = cpu_calls(cli)
    assert len(calls) == len(USES)
    assert (calls["training"]["operation"], calls["decoding"]["operation"]) == ("attention", "attention")
    assert why_not(calls["gsa decoding"])["sdpa"] == "does not implement gsa"


def test_every_backend_is_chosen_or_explained(cli):
    for call in cpu_calls(cli).values():
        assert {call["chosen"], *why_not(call)} >= {"triton", "sdpa", "cpu", "portable", "reference"}
        assert why_not(call)["reference"] == "runs only by name"
        assert why_not(call)["triton"] != "can run, but ranks lower"


class Picky(attune.Backend):
    name = "picky"
    attention = None

    def reasons(self, call):
        return ["[red]no masks[/red] :smile:"] if "key_mask" in call.features else []

    def priority(self, call):
        return 10**6


def test_the_answer_follows_the_call_and_reasons_stay_text(cli, with_backend):
    with_backend(Picky)
    calls = cpu_calls(cli)
    assert calls["training"]["chosen"] == "picky"
    assert why_not(calls["training"])["cpu"] == "can run, but ranks lower"
    assert calls["training, padded"]["chosen"] == "cpu"
    assert "picky: [red]no masks[/red] :smile:" in cli("info").out


def test_a_backend_named_in_the_environment_is_chosen_or_none_is(cli, with_backend, monkeypatch):
    with_backend(Picky)
    monkeypatch.setenv("ATTUNE_BACKEND", "picky")
    calls = cpu_calls(cli)
    assert why_not(calls["training"])["cpu"] == "ATTUNE_BACKEND asks for picky"
    assert calls["training, padded"]["chosen"] is None


def test_an_unknown_backend_in_the_environment_is_refused(cli, monkeypatch):
    monkeypatch.setenv("ATTUNE_BACKEND", "quantum")
    assert "ATTUNE_BACKEND: unknown backend 'quantum'" in cli("info").error
