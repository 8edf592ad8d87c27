import argparse

import pytest
from markdown_it import MarkdownIt

from optimum.attune.commands import compare, execute
from tests.benchmarking.result_files import noisy, write_plain

NAMES = [f"test_{number}" for number in range(20)]


@pytest.fixture
def command(tmp_path, capsys):
    def run(base, head, *options, cpu="Some CPU", data=True):
        files = [
            write_plain(tmp_path / "base.json", base, data=data),
            write_plain(tmp_path / "head.json", head, data=data, cpu=cpu) if head else tmp_path / "absent.json",
        ]
        parser = argparse.ArgumentParser()
        compare.add_arguments(parser)
        code = execute("compare", compare.run, parser.parse_args([*map(str, files), *options]))
        return code, "".join(capsys.readouterr())

    return run


def suite(seed, **factors):
    return {name: noisy(0.01 * factors.get(name, 1), seed=[seed, number]) for number, name in enumerate(NAMES)}


@pytest.mark.parametrize("data", [True, False])
def test_exactly_one_regression_fails(command, data):
    code, out = command(suite(0), suite(1, test_7=1.03, test_8=0.5), data=data)
    assert code == 1
    assert [line.split()[-1] for line in out.splitlines() if line.startswith("slower")] == ["test_7"]
    assert [line.split()[-1] for line in out.splitlines() if line.startswith("faster")] == ["test_8"]
    assert "Regression: 1 of 20 slower by more than 2%" in out


@pytest.mark.parametrize(
    ("factor", "options", "expected"),
    [(1.0, (), 0), (1.01, (), 0), (1.01, ("--threshold", "0.5"), 1), (1.03, ("--threshold", "5%"), 0), (50, (), 1)],
)
def test_threshold(command, factor, options, expected):
    code, out = command(suite(0), suite(1, test_3=factor), *options)
    assert code == expected
    assert ("No regression:" in out) == (expected == 0)


@pytest.mark.parametrize("threshold", ["-1", "nan", "inf", "two"])
def test_a_bad_threshold_is_refused(command, threshold):
    with pytest.raises(SystemExit, match="2"):
        command(suite(0), suite(0), f"--threshold={threshold}")


@pytest.mark.parametrize(
    ("base", "head"),
    [(noisy(1, noise=0.3, count=12), noisy(1.05, noise=0.3, count=12, seed=1)), ([1.0], [2.0])],
    ids=["noisy", "one round"],
)
def test_what_cannot_be_judged_is_said(command, base, head):
    code, out = command({"a": base}, {"a": head})
    assert code == 0
    assert out.endswith("No regression shown: 0 of 1 slower by more than 2%; 1 too noisy to judge.\n")


def test_constant_samples_are_judged(command):
    assert command({"a": [1.0] * 5}, {"a": [1.02] * 5})[0] == 0
    assert command({"a": [1.0] * 5}, {"a": [1.03] * 5})[0] == 1


@pytest.mark.parametrize("options", [(), ("--markdown",)])
def test_missing_benchmarks_and_other_hardware_are_said(command, options):
    code, out = command({"a": noisy(1), "gone": noisy(1)}, {"a": noisy(1), "added": noisy(1)}, *options, cpu="Other")
    assert code == 0
    lines = out.lower().splitlines()
    for words in (("missing from head", "gone"), ("missing from base", "added"), ("different hardware", "other")):
        assert any(all(word in line for word in words) for line in lines)
    assert "2 missing from one run; the hardware differs" in out


def test_unusable_input_exits_with_two(command):
    code, out = command({"a": noisy(1)}, None)
    assert (code, "absent.json: No such file" in out) == (2, True)
    code, out = command({"a": noisy(1)}, {"b": noisy(1)})
    assert (code, "no benchmark in common" in out) == (2, True)


@pytest.mark.parametrize("name", ["a|b", r"a\|b", "`a``", "<img src=x>", "[a](b) *c* @d #1", "a\n# b", "\x1b[2J"])
def test_names_stay_text(command, name):
    results = {name: noisy(1)}
    out = command({**results, f"{name} too": noisy(1)}, results, "--markdown", cpu=name)[1]
    tokens = MarkdownIt().enable("table").parse(out)
    inline = [child for token in tokens for child in token.children or []]
    assert {child.type for child in inline} == {"text", "code_inline", "strong_open", "strong_close"}
    assert not any(mark in child.content for child in inline if child.type == "text" for mark in "@#<`")
    cells = [token.children[0].content for token in tokens if token.type == "inline" and token.level == 4]
    assert cells[-1] == name.replace("\n", r"\n").replace("\x1b", r"\x1b")
    assert "\x1b" not in command(results, results, cpu=name)[1]
