import pytest

from tests.sweep import __main__ as command
from tests.sweep import record
from tests.sweep.comparison import TOLERANCE
from tests.sweep.examination import FAILED, NOT_RUN, PASSED

ROWS = {
    "sound": {"status": PASSED, "stock_pair_fault": "broadcast", "patches": ["constant"], "errors": {"outputs": 0.0}},
    "wrong": {"status": FAILED, "stock_pair_fault": None, "reason": "outputs: off by 1.0e+00"},
    "absent": {"status": NOT_RUN, "reason": "ImportError: `a` | <b>"},
}


@pytest.fixture
def made_up(monkeypatch, tmp_path):
    monkeypatch.setattr(command, "TYPES", list(ROWS))
    monkeypatch.setattr(command, "examine", ROWS.get)
    monkeypatch.setattr(record, "RECORD", tmp_path / "sweep.json")
    monkeypatch.setattr(record, "PAGE", tmp_path / "page.md")
    record.PAGE.write_text(f"Kept.\n{record.MARK}Stale.\n")


def test_the_page_shows_the_record():
    assert record.PAGE.read_text(encoding="utf-8") == record.page_for(record.load(record.RECORD))


def test_the_recorded_sweep_is_whole_and_clean():
    rows = record.load(record.RECORD)["types"].values()
    passed = [row for row in rows if row["status"] == PASSED]
    assert len(passed) >= 245
    assert FAILED not in {row["status"] for row in rows}
    assert max(error for row in passed for name, error in row["errors"].items() if name != "planted") < TOLERANCE


def test_most_causal_types_and_the_usual_encoders_get_the_fast_paths():
    rows = {name: row for name, row in record.load(record.RECORD)["types"].items() if row["status"] == PASSED}
    shares = {path: share for path, (_, share) in record.coverage(rows).items()}
    assert min(shares["padding"], shares["loss"]) >= 0.8
    assert shares["layers"] >= 0.7
    for name in ("roberta", "xlm-roberta", "modernbert", "distilbert"):
        assert rows[name]["ran"].keys() >= {"padding", "layers", "loss"}


@pytest.mark.usefixtures("made_up")
def test_a_whole_run_is_recorded_with_its_failures():
    assert command.main([]) == 1
    assert record.load(record.RECORD)["types"] == ROWS
    page = record.PAGE.read_text()
    assert page.startswith("Kept.\n")
    assert "Stale" not in page
    assert "1 passed, 1 failed, 1 not run" in page
    assert "| `sound` |  |  |  |  |  |  |  | yes | **fails** |" in page
    assert "| `wrong` | `outputs: off by 1.0e+00` |" in page
    assert "| `absent` | `ImportError: 'a' \\| <b>` |" in page


@pytest.mark.usefixtures("made_up")
@pytest.mark.parametrize(("name", "status"), [("sound", 0), ("wrong", 1), ("absent", 1)])
def test_a_run_of_named_types_records_nothing(name, status):
    assert command.main([name]) == status
    assert not record.RECORD.exists()
    assert "Stale" in record.PAGE.read_text()


def test_an_unknown_type_is_refused(capsys):
    with pytest.raises(SystemExit):
        command.main(["lama"])
    assert "'lama'" in capsys.readouterr().err


def test_another_format_version_is_refused(tmp_path):
    (tmp_path / "sweep.json").write_text('{"version": 2}')
    with pytest.raises(ValueError, match="format version 2"):
        record.load(tmp_path / "sweep.json")
