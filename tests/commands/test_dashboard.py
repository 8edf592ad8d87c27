import json
import re

import pytest

from optimum.attune.benchmarking.dashboard import folder, summary
from perf.experiment.planting import commit_everything
from perf.store import git
from tests.benchmarking.dashboard.synthetic import commit_of, make_run, save

PLAIN = {"benchmarks": [{"name": "test_sort", "stats": {"data": [0.5, 0.25, 0.75]}}]}


@pytest.fixture
def results(tmp_path):
    return save([make_run(0), make_run(1)], tmp_path / "results")


def embedded(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.read_text(encoding="utf-8"))[1])


def test_stored_and_plain_files_are_read_and_damaged_ones_named(cli, results, tmp_path):
    (results / "plain.JSON").write_bytes(json.dumps(PLAIN, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    (results / "cut.json").write_text('{"benchmarks": [')
    (results / "gone.json").symlink_to("nowhere")
    (results / "notes.txt").write_text("not results")
    page = tmp_path / "new" / "page.html"

    outcome = cli("dashboard", results, "-o", page)

    assert outcome.code == 0
    assert "skipped cut.json: not valid JSON" in outcome.err
    content = embedded(page)
    assert [problem.partition(":")[0] for problem in content["skipped"]] == ["cut.json", "gone.json"]
    assert [len(setup["runs"]) for setup in content["setups"]] == [2, 1]
    (rival,) = content["setups"][1]["cases"][0]["rivals"]
    assert (rival["q1"], rival["median"], rival["q3"]) == ([0.375], [0.5], [0.625])
    assert str(tmp_path) not in page.read_text(encoding="utf-8")


def test_without_results_the_last_page_is_kept(cli, tmp_path):
    page = tmp_path / "page.html"
    page.write_text("the last page")
    assert "holds no usable benchmark results" in cli("dashboard", tmp_path, "-o", page).error
    assert "is not a folder" in cli("dashboard", tmp_path / "absent", "-o", page).error
    assert page.read_text() == "the last page"


def test_results_are_never_overwritten(cli, results):
    for output in (results, next(results.rglob("*.json"))):
        assert "--output must name an HTML file" in cli("dashboard", results, "-o", output).error


@pytest.mark.parametrize(("module", "limit"), [(folder, "MAX_FILES"), (summary, "MAX_POINTS")])
def test_size_limits_are_stated(cli, results, tmp_path, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 1)
    assert "the limit of 1" in cli("dashboard", results, "-o", tmp_path / "page.html").error


def test_json_and_the_page_hold_the_same_answer(cli, results, tmp_path):
    save([make_run(2, {"dense: automatic": 2.5})], results)
    answer = json.loads(cli("dashboard", results, "--json", "-o", tmp_path / "page.html").out)
    assert (answer["format"], answer["version"]) == ("attune-dashboard", 1)
    (found,) = answer["regressions"]
    expected = {"benchmark": "dense: automatic", "device": "Test GPU", "metric": "time", "commits": None}
    expected |= {"commit": commit_of(2), "previous_commit": commit_of(1), "ratio": pytest.approx(2.5, rel=0.01)}
    assert {name: found[name] for name in expected} == expected
    assert [(it["benchmark"], it["peer"]) for it in answer["behind_peer"]] == [("dense: automatic", "fast peer")]
    assert embedded(tmp_path / "page.html")["summary"].items() <= answer.items()
    assert json.loads(cli("dashboard", results, "--json", "--threshold", "200").out)["regressions"] == []
    assert "--output, or ask for --json" in cli("dashboard", results).error


def test_inside_a_repository_a_range_lists_its_commits(cli, tmp_path):
    commits = []
    for number in range(4):
        (tmp_path / "code.txt").write_text(str(number))
        commit_everything(tmp_path)
        commits.append(git(tmp_path, "rev-parse", "HEAD").decode().strip())
    save(
        [make_run(0, commit=commits[0]), make_run(1, {"dense: automatic": 2}, commit=commits[3])], tmp_path / "results"
    )
    (found,) = json.loads(cli("dashboard", tmp_path / "results", "--json").out)["regressions"]
    assert found["commits"] == [{"commit": commit, "subject": "Base"} for commit in commits[:0:-1]]
