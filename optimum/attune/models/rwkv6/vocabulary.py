"""The two files that hold RWKV's "World" vocabulary. Both list Python literals, which are parsed and never run."""

import ast
import codecs
import os
import re
import warnings
from pathlib import Path

MAX_FILE_BYTES = 16 << 20
MAX_TOKEN_BYTES = 256

_LITERAL = rb"""(?P<literal>b?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"))"""
_NUMBERED = re.compile(rb"(?P<id>\d{1,9}) " + _LITERAL + rb" (?P<length>\d{1,9})")  # rwkv_vocab_v20230424.txt
_BARE = re.compile(_LITERAL)  # vocab.txt, where the id is the line's index


def read_vocabulary(path: str | os.PathLike[str]) -> list[bytes]:
    """The tokens with ids from 1 on. Id 0 marks the end of a text, and has no bytes."""
    with open(path, "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than a vocabulary may be, {MAX_FILE_BYTES >> 20} MiB")
    lines = [line.strip() for line in data.removeprefix(codecs.BOM_UTF8).strip().splitlines()]
    numbered = bool(lines) and lines[0][:1].isdigit()
    tokens: dict[bytes, None] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about escapes that Python does not know
        for index, line in enumerate(lines if numbered else lines[1:], start=1):
            try:
                token = _parsed(line, index, numbered)
                if token in tokens:
                    raise ValueError(f"{token!r} is listed twice")
            except (ValueError, SyntaxError) as error:
                raise ValueError(f"{path}, line {index if numbered else index + 1}: {error}") from None
            tokens[token] = None
    if absent := [byte for byte in range(256) if bytes([byte]) not in tokens]:
        raise ValueError(f"{path} is not a World vocabulary: it has no token for the byte {absent[0]:#04x}")
    return list(tokens)


def _parsed(line: bytes, index: int, numbered: bool) -> bytes:
    too_long = f"a token must have 1 to {MAX_TOKEN_BYTES} bytes"
    if len(line) > 8 * MAX_TOKEN_BYTES:
        raise ValueError(too_long)
    match = (_NUMBERED if numbered else _BARE).fullmatch(line)
    if match is None:
        raise ValueError(f"expected {'an id, a quoted token and its length' if numbered else 'a quoted token'}")
    value = ast.literal_eval(match["literal"].decode())
    token: bytes = value.encode() if isinstance(value, str) else value
    if not 0 < len(token) <= MAX_TOKEN_BYTES:
        raise ValueError(too_long)
    if numbered and (int(match["id"]), int(match["length"])) != (index, len(token)):
        raise ValueError(f"expected the id {index} and the length {len(token)}")
    return token


def write_vocabulary(path: Path, tokens: list[bytes], numbered: bool) -> None:
    if numbered:
        lines = [f"{index} {token!r} {len(token)}" for index, token in enumerate(tokens, start=1)]
    else:
        lines = [repr(token) for token in (b"<s>", *tokens)]
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
