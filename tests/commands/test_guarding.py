"""`compare` and `dashboard` on what the first release's `bench --json` wrote."""

import json
from pathlib import Path

import pytest

RECORDED = Path(__file__).with_name("bench_version_1.json")


@pytest.fixture
def write(tmp_path):
    def edited(name, stock=1.0, patched=1.0, encoding="utf-8", **fields):
        result = {**json.loads(RECORDED.read_text()), **fields}
        for side, factor in (("stock", stock), ("patched", patched)):
            figures = result["tasks"]["reward_pair"][side]
            figures["samples"] = [factor * sample for sample in figures["samples"]]
        (tmp_path / name).write_text(json.dumps(result, indent=2), encoding=encoding, newline="\r\n")
        return tmp_path / name

    return edited


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"encoding": "utf-8-sig"}, 0),
        ({"patched": 2, "encoding": "utf-16"}, 1),
        ({"stock": 2, "patched": 2}, 0),
        ({"stock": 2, "patched": 2, "parameters": 1}, 1),
    ],
    ids=["same", "slower", "slower machine", "larger model"],
)
def test_both_commands_give_one_verdict(cli, write, tmp_path, changes, code):
    assert cli("compare", write("run-9.json"), write("run-10.json", **changes)).code == code
    found = json.loads(cli("dashboard", tmp_path, "--json").out)["regressions"]
    expected = ("distilbert/distilgpt2 reward_pair B2 T128 float32: patched", "run-9.json", "run-10.json", None)
    assert [(it["benchmark"], it["previous_file"], it["file"], it["commit"]) for it in found] == [expected] * code


def test_an_upgrade_of_this_package_stays_in_the_history(cli, write, tmp_path):
    versions = {**json.loads(write("a.json").read_text())["versions"], "optimum-attune": "9"}
    write("b.json", patched=2, versions=versions)
    assert len(json.loads(cli("dashboard", tmp_path, "--json").out)["regressions"]) == 1


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"version": 2}, "bench format 2 is not known"),
        ({"length": "long"}, '"length" must be a whole number'),
        ({"length": 64}, "no benchmark in common"),
    ],
)
def test_what_does_not_compare_is_refused(cli, write, fields, words):
    assert words in cli("compare", RECORDED, write("head.json", **fields)).error
