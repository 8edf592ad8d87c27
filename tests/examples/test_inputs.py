"""A user's own data, checkpoints and flags."""

import json
import runpy
import shutil

import pytest
import torch

from .cases import assert_same_gradients, each, resuming
from .running import EXAMPLES, run

ROW = b'{"text": "Calm sea."}\n'


@pytest.fixture(scope="module")
def inputs():
    return runpy.run_path(EXAMPLES / "inputs.py")


@each(["rwkv4"])
def test_a_file_with_a_bom_and_crlf_trains_as_a_clean_one(alone, arguments, name, tmp_path):
    lines = (EXAMPLES / "made_up" / "texts.jsonl").read_bytes().splitlines()
    (tmp_path / "saved.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([*lines[:3], b"", *lines[3:]]))
    assert_same_gradients(run(*arguments(name, tmp_path), "--data", tmp_path / "saved.jsonl"), alone(name))


@each(["reward", "rwkv4", "trl-reward", "trl-sft", "trl-dpo", "fsdp2"])
def test_every_example_reads_the_file_that_it_is_given(arguments, name, tmp_path):
    (tmp_path / "mine.jsonl").write_text('\n{"question": "Why?"}\n')
    with pytest.raises(SystemExit, match=r'mine.jsonl, line 2: "(prompt|text)" must be a string'):
        run(*arguments(name, tmp_path), "--data", tmp_path / "mine.jsonl")


def test_text_is_kept_as_it_is_and_other_fields_are_dropped(inputs, tmp_path):
    text = " caf\u00e9\u2028\x85\r\n\U0001f30a"
    (tmp_path / "rows").write_text(json.dumps({"text": text, "id": 7}, ensure_ascii=False), encoding="utf-8")
    assert inputs["read_rows"](tmp_path / "rows", "texts") == [{"text": text}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no rows"),
        (b"\xef\xbb\xbf\r\n", "has no rows"),
        (ROW + b'{"text": "cut', "line 2: each line must be one JSON object"),
        (b'[{"text": "a"}]', "line 1: each line must be one JSON object"),
        (b"[" * 100_000, "line 1: each line must be one JSON object"),
        (ROW + b'{"text": 3}', 'line 2: "text" must be a string'),
        (b'{"text": ""}', "not empty"),
        (b'{"text": "\\ud83c"}', "surrogate"),
        (ROW.decode().encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(inputs, tmp_path, content, message):
    (tmp_path / "rows").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        inputs["read_rows"](tmp_path / "rows", "texts")


def test_a_missing_file_a_folder_and_a_huge_file_are_refused(inputs, tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(inputs["MAX_BYTES"] + 1)
    for name, message in (("absent", "No such file"), (".", "directory"), ("huge", "larger than 1,073,741,824")):
        with pytest.raises(SystemExit, match=message):
            inputs["read_rows"](tmp_path / name, "texts")


@each(["reward"])
def test_a_bad_checkpoint_is_refused_with_the_cause(alone, arguments, name, tmp_path):
    flag, folder = resuming(tmp_path)
    file = shutil.copytree(resuming(alone("rwkv4")["output"])[1], tmp_path / folder) / "training.pt"
    for message, spoil in (
        ("another model", lambda: None),
        ("not a checkpoint of version 1", lambda: torch.save({"version": 2}, file)),
        ("cannot read", lambda: file.write_bytes(file.read_bytes()[:100])),
        ("FileNotFoundError", file.unlink),
    ):
        spoil()
        with pytest.raises(SystemExit, match=message):
            run(*arguments(name, tmp_path / "output"), flag, folder)


def test_state_tuning_refuses_a_model_that_has_no_state(saved, tmp_path):
    with pytest.raises(SystemExit, match="a llama model, not RWKV"):
        run("rwkv_state", saved("llama"), tmp_path)


def test_a_count_below_one_is_refused(saved, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run("rwkv_state", saved("rwkv"), tmp_path, "--save_steps", 0)
    assert "--save_steps: must be at least 1" in capsys.readouterr().err
