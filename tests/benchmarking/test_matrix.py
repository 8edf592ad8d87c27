"""The matrix's result files, and the tables that are made of them."""

import json

import pytest
from markdown_it import MarkdownIt

from optimum.attune.benchmarking import matrix
from optimum.attune.benchmarking.dashboard.folder import read_folder
from optimum.attune.benchmarking.matrix import MatrixRun, matrix_table, parse_matrix, save_matrix
from optimum.attune.benchmarking.results import ResultsError, load_json
from tests.benchmarking.dashboard.synthetic import MATRIX_RUNS
from tests.matrix import table


def test_each_kind_of_outcome_is_told_apart():
    found = matrix_table(MATRIX_RUNS)
    assert [column["name"] for column in found["columns"]] == ["cpu", "cuda", "hpu", "hpu-sim lazy"]
    assert [[entry["status"] for entry in row["entries"]] for row in found["rows"]] == [
        ["passed on hardware", "not run", "not run", "failed"],
        ["unsupported", "not run", "not run", "passed in simulation"],
    ]
    on_cpu, *_, simulated = found["rows"][1]["entries"]
    assert (on_cpu["reasons"], simulated["reasons"]) == (["needs hpu tensors"], ["no soft cap"])
    assert simulated["counts"] == {"passed": 1, "unsupported": 1}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_run_reads_back_however_it_was_saved_again(encoding, tmp_path):
    save_matrix(MATRIX_RUNS[1], path := tmp_path / "run.json")
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_folder(tmp_path) == ([], MATRIX_RUNS[1:], [])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "upgrade optimum-attune"),
        ({"simulated": None}, '"simulated"'),
        ({"cells": []}, '"cells"'),
        ({"cells": [3]}, "cell 1 needs"),
        ({"cells": [MATRIX_RUNS[0].cells[0]._replace(outcome="fine")._asdict()]}, "cell 1 needs"),
        ({"hardware": 3}, '"hardware" must be text'),
    ],
)
def test_a_damaged_file_is_named_with_the_cause(change, words, tmp_path):
    save_matrix(MATRIX_RUNS[0], path := tmp_path / "run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ResultsError, match=f"run.json: .*{words}"):
        load_json(path, parse_matrix)


def test_the_size_limit_is_stated(monkeypatch):
    monkeypatch.setattr(matrix, "MAX_ENTRIES", 7)
    with pytest.raises(ResultsError, match="the limit of 7"):
        matrix_table(MATRIX_RUNS)


def test_a_files_words_stay_text_in_the_docs():
    words = "<b>a</b> | [b](c) *d* _e_ `f`\n# g"
    cell = matrix.Cell(words, words, "float32", "causal", "unsupported", words)
    html = MarkdownIt().enable("table").render(table.markdown([MatrixRun(words, (cell,), hardware=words)]))
    assert html.count("&lt;b&gt;a&lt;/b&gt; | [b](c) *d* _e_ `f` # g") == 6


@pytest.mark.parametrize("reason", ["# a", "- a", "+ a", "2. a", "2) a", "---"])
def test_a_reason_opens_no_block_in_the_docs(reason):
    cell = matrix.Cell("wkv4", "mine", "float32", "state", "unsupported", reason)
    assert f"<li>{reason}</li>" in MarkdownIt().render(table.markdown([MatrixRun("cpu", (cell,))]))


def test_the_docs_show_the_recorded_results():
    assert table.PAGE.read_text(encoding="utf-8") == table.current_page(), "run make matrix-table"
