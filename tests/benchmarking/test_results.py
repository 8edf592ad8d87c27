import copy
import json
import os
import subprocess
import sys

import pytest

from optimum.attune.benchmarking import results
from optimum.attune.benchmarking.results import Benchmark, ResultsError, Run, load_run, parse_run, save_run
from tests.benchmarking.result_files import plain_document

DOCUMENT = plain_document({"test_größe": [0.003, 0.001, 0.002]})
RUN = Run(
    (
        Benchmark.from_samples(
            [0.5, 0.25, 0.125, 1.0],
            name="dense: triton",
            case="dense",
            rival="triton",
            role="ours",
            peak_memory=0,
            first_call=2.5,
            interleaving="ab",
            batches=2,
            facts={"survives_ddp": False},
        ),
    ),
    commit="b" * 40,
    dirty=True,
    subject="Añadir",
    device="cpu",
    hardware="Intel(R) Xeon(R) @ 2.00GHz",
    threads=1,
    versions={"python": "3.12.1", "torch": "2.13.0+cpu"},
)


def test_reads_what_pytest_benchmark_writes_for_another_project(tmp_path):
    (tmp_path / "test_sum.py").write_text("def test_sum(benchmark):\n    benchmark.pedantic(sum, ([1, 2],), rounds=5)")
    command = [sys.executable, "-m", "pytest", "-q", "--benchmark-json=out.json"]
    # pytest-benchmark switches itself off where it finds xdist's variables.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)
    stats = json.loads((tmp_path / "out.json").read_text())["benchmarks"][0]["stats"]
    run = load_run(tmp_path / "out.json")
    (benchmark,) = run.benchmarks
    assert (benchmark.name, benchmark.role, benchmark.rounds) == ("test_sum.py::test_sum", "other", 5)
    assert benchmark.samples == tuple(stats["data"])
    assert benchmark.median == pytest.approx(stats["median"])
    assert run.hardware


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_crlf_read_as_clean(tmp_path, encoding):
    text = json.dumps(DOCUMENT, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "a.json").write_bytes(text.encode(encoding))
    run = load_run(tmp_path / "a.json")
    assert run == parse_run(DOCUMENT)
    assert (run.benchmarks[0].name, run.benchmarks[0].median, run.hardware) == ("test_größe", 0.002, "Some CPU")


def test_stored_form_round_trips(tmp_path):
    save_run(RUN, tmp_path / "new" / "a.json")
    assert load_run(tmp_path / "new" / "a.json") == RUN
    assert RUN.setup == "intel-xeon-2.00ghz-1-thread_torch-2.13.0-cpu"


def test_a_summary_alone_is_read_and_stored(tmp_path):
    run = parse_run(plain_document({"a": [1.0, 2.0, 3.0]}, data=False))
    (benchmark,) = run.benchmarks
    assert (benchmark.samples, benchmark.q1, benchmark.median, benchmark.q3) == ((), 1.5, 2.0, 2.5)
    save_run(run, tmp_path / "a.json")
    assert load_run(tmp_path / "a.json") == run


def with_stats(**stats):
    return json.dumps({"benchmarks": [{"name": "a", "stats": stats}]}).encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "is empty"),
        (json.dumps(DOCUMENT).encode()[:-20], "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"\x89PNG\xff\xfe", "not UTF-8"),
        (b"[1]", 'no "benchmarks" list'),
        (b'{"benchmarks": []}', "no benchmarks"),
        (b'{"format": "attune-results", "version": 2, "benchmarks": []}', "upgrade"),
        (json.dumps({"benchmarks": DOCUMENT["benchmarks"] * 2}).encode(), "appears twice"),
        (with_stats(), "no samples"),
        (with_stats(data=[1, float("nan")]), "got nan"),
        (with_stats(data=[1, -1]), "got -1"),
        (with_stats(data=["1"]), "got '1'"),
        (with_stats(median=0), "is zero"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_gives_one_error_with_file_and_cause(tmp_path, content, cause):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(ResultsError, match=rf"bad\.json: .*{cause}"):
        load_run(tmp_path / "bad.json")


def test_missing_and_oversized_files_are_refused(tmp_path):
    with pytest.raises(ResultsError, match="No such file"):
        load_run(tmp_path / "absent.json")
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(results.MAX_BYTES + 1)
    with pytest.raises(ResultsError, match="limit of 256 MiB"):
        load_run(tmp_path / "huge.json")


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@pytest.mark.parametrize("wrong", [None, True, -1, 10**400, float("inf"), "\ud800", [[]], {"a": {}}], ids=type)
def test_a_wrong_value_anywhere_is_refused_or_harmless(tmp_path, wrong):
    save_run(RUN, tmp_path / "a.json")
    refused = 0
    for document in (copy.deepcopy(DOCUMENT), json.loads((tmp_path / "a.json").read_text())):
        for node, key in list(places(document)):
            right, node[key] = node[key], wrong
            try:
                run = parse_run(document)
            except ResultsError:
                refused += 1
            else:
                assert (run.machine + run.setup + run.benchmarks[0].name).encode()
                assert 0 < run.benchmarks[0].median < 10
            node[key] = right
    assert refused
