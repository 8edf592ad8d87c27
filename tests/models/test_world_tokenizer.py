"""The World tokenizer, on a small vocabulary written in both published formats."""

import codecs
import json
import pickle
import random

import pytest
import transformers

from optimum import attune
from optimum.attune.models.rwkv6 import vocabulary
from tests.models.golden import golden_fields

WORDS = ["ab", "abcd", " ab", "  ", "\n\n", "it's", '"\\', "é", "你好", "\u2028", " .", "b c"]
PIECES = [*(bytes([byte]) for byte in range(256)), *(word.encode() for word in WORDS), "😀".encode()[:3]]
NUMBERED, BARE = "rwkv_vocab_v20230424.txt", "vocab.txt"


def ids_of(*pieces):
    return [1 + PIECES.index(piece.encode() if isinstance(piece, str) else piece) for piece in pieces]


def literal(piece):
    """As in the published file: a string wherever the bytes are text."""
    try:
        return repr(piece.decode())
    except UnicodeDecodeError:
        return repr(piece)


FILES = {
    NUMBERED: "".join(f"{index} {literal(piece)} {len(piece)}\n" for index, piece in enumerate(PIECES, 1)).encode(),
    BARE: "".join(f"{piece!r}\n" for piece in [b"<s>", *PIECES]).encode(),
}


def repository(folder, file=NUMBERED, tokenizer_class="Rwkv6Tokenizer"):
    (folder / file).write_bytes(FILES[file])
    (folder / "config.json").write_text(json.dumps(golden_fields("rwkv6")))
    (folder / "added_tokens.json").write_text('{"<s>": 0}')
    (folder / "remote.py").write_text("raise AssertionError('the remote code ran')")
    fields = {"tokenizer_class": tokenizer_class, "auto_map": {"AutoTokenizer": [f"remote.{tokenizer_class}", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(fields))
    return folder


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return attune.Rwkv6Tokenizer.from_pretrained(repository(tmp_path_factory.mktemp("world")))


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("", []),
        ("abcd ab", ["abcd", " ab"]),
        ("abcx", ["ab", "c", "x"]),  # The longer token fails at its last byte.
        ("   ab\n\n\n", ["  ", " ab", "\n\n", "\n"]),
        ("é你好你", ["é", "你好", b"\xe4", b"\xbd", b"\xa0"]),
        ("😀 .", ["😀".encode()[:3], b"\x80", " ."]),
    ],
)
def test_the_longest_token_wins_and_decoding_gives_the_text_back(tokenizer, text, pieces):
    assert tokenizer(text).input_ids == ids_of(*pieces)
    assert tokenizer.decode(ids_of(*pieces)) == text


@pytest.mark.parametrize("seed", range(3))
def test_any_text_is_cut_greedily(tokenizer, seed):
    text = "".join(random.Random(seed).choices([*WORDS, *"abcd .\n\r\0你😀😁", "<s>"], k=300))
    rest, pieces = text.encode(), []
    while rest:
        pieces.append(max((piece for piece in PIECES if rest.startswith(piece)), key=len))
        rest = rest[len(pieces[-1]) :]
    assert tokenizer.encode(text, split_special_tokens=True) == ids_of(*pieces)
    assert tokenizer.decode(ids_of(*pieces)) == text


def test_id_zero_ends_and_pads_a_text_and_spare_ids_decode_to_nothing(tokenizer):
    batch = tokenizer(["ab", "ab<s>é"], padding=True, padding_side="left")
    assert batch.input_ids == [[0, 0, *ids_of("ab")], [*ids_of("ab"), 0, *ids_of("é")]]
    assert batch.attention_mask == [[0, 0, 1], [1, 1, 1]]
    assert tokenizer.batch_decode(batch.input_ids, skip_special_tokens=True) == ["ab", "abé"]
    assert tokenizer.decode([*ids_of("ab"), 65535, *ids_of(b"\xe4")]) == "ab\ufffd"


@pytest.mark.parametrize(
    ("file", "tokenizer_class", "expected"),
    [
        (NUMBERED, "Rwkv6Tokenizer", ids_of(" ab", " ", "c", "  ", "é", "\n")),
        (BARE, "Rwkv5Tokenizer", [0, *ids_of("ab", " ", "c", " ", " ", "é")]),
    ],
)
def test_a_repository_loads_without_its_code_and_round_trips(file, tokenizer_class, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: pytest.fail(prompt))
    loaded = transformers.AutoTokenizer.from_pretrained(repository(tmp_path, file, tokenizer_class))
    loaded.add_tokens(["<tool>"])
    loaded.save_pretrained(tmp_path / "saved")
    assert "auto_map" not in (tmp_path / "saved" / "tokenizer_config.json").read_text()
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    for same in (loaded, saved, pickle.loads(pickle.dumps(loaded))):
        assert same(" ab c  é\n").input_ids == expected
        assert same("<tool>").input_ids[-1] == len(PIECES) + 1
    assert attune.Rwkv6Tokenizer.from_pretrained(tmp_path)("  ab").input_ids == ids_of("  ", "ab")


@pytest.mark.parametrize("name", ["Rwkv5Tokenizer", "Rwkv6Tokenizer"])
def test_another_models_tokenizer_of_the_same_name_still_runs_when_trusted(name, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    repository(tmp_path, tokenizer_class=name)
    (tmp_path / "config.json").write_text('{"model_type": "rwkv5"}')
    (tmp_path / "remote.py").write_text(f"import optimum.attune\nclass {name}(optimum.attune.Rwkv6Tokenizer): own = 1")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=True).own == 1


@pytest.mark.parametrize(
    ("name", "flags", "before", "after"),
    [
        ("Rwkv6Tokenizer", ["add_bos_token"], [0], []),
        ("Rwkv6Tokenizer", ["add_eos_token"], [], [0]),
        ("Rwkv6Tokenizer", ["add_bos_token", "add_eos_token"], [0], [0]),
        ("Rwkv5Tokenizer", ["add_eos_token"], [0], [0]),
    ],
)
def test_id_zero_is_added_on_request_and_that_is_saved(name, flags, before, after, tmp_path):
    load = transformers.AutoTokenizer.from_pretrained
    loaded = load(repository(tmp_path, tokenizer_class=name), **dict.fromkeys(flags, True))
    loaded.save_pretrained(tmp_path / "saved")
    load(tmp_path / "saved").save_pretrained(tmp_path / "again")
    for same in (loaded, load(tmp_path / "again")):
        assert same("ab").input_ids == [*before, *ids_of("ab"), *after]
        assert same("ab", add_special_tokens=False).input_ids == ids_of("ab")


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize(
    "resave",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: codecs.BOM_UTF8 + data,
        lambda data: data.rstrip(),
        lambda data: b"\n" + data.replace(b"\n", b" \n") + b"\n",
    ],
)
def test_a_file_saved_another_way_reads_the_same(file, resave, tmp_path):
    (tmp_path / file).write_bytes(resave(FILES[file]))
    assert vocabulary.read_vocabulary(tmp_path / file) == PIECES


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("98 chr(97) 1", "line 98: expected an id, a quoted token and its length"),
        ("98 'a' 2", "line 98: expected the id 98 and the length 1"),
        ("99 'a' 1", "line 98: expected the id 98"),
        ("98 '`' 1", "line 98: b'`' is listed twice"),
        ("98 '\\x' 1", "line 98: "),
        (f"98 '{'a' * 300}' 300", "line 98: a token must have 1 to 256 bytes"),
        ("98 'aa' 2", "no token for the byte 0x61"),
    ],
)
def test_a_bad_line_is_named(line, message, tmp_path):
    (tmp_path / NUMBERED).write_bytes(FILES[NUMBERED].replace(b"\n98 'a' 1\n", f"\n{line}\n".encode()))
    with pytest.raises(ValueError, match=message):
        attune.Rwkv6Tokenizer(tmp_path / NUMBERED)


def test_a_huge_or_absent_vocabulary_is_refused(tmp_path):
    with pytest.raises(ValueError, match="found neither"):
        attune.Rwkv6Tokenizer.from_pretrained(tmp_path)
    with open(tmp_path / BARE, "wb") as file:
        file.truncate(vocabulary.MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match="16 MiB"):
        attune.Rwkv6Tokenizer.from_pretrained(tmp_path)
