"""The text that a model is measured on."""

import codecs
import os

from . import BenchError

MAX_BYTES = 2**20
DEFAULT_NAME = "Python's language reference"
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def default_text() -> str:
    """English prose with some code, which ships with Python."""
    from pydoc_data.topics import topics

    return "\n".join(dict.fromkeys(topics.values()))


def read_text(path: str | os.PathLike[str]) -> str:
    """The first `MAX_BYTES` of a file, without a byte order mark and with plain line ends."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES)
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from None
    encoding = next((name for marks, name in _MARKS if content.startswith(marks)), "utf-8-sig")
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(content, final=len(content) < MAX_BYTES)
    except UnicodeDecodeError as error:
        name = encoding.removesuffix("-sig").upper()
        raise BenchError(f"{path} is not {name} text (at byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise BenchError(f"{path} holds NUL characters, so it is binary or UTF-16 without a mark; save it as UTF-8")
    if not text.strip():
        raise BenchError(f"{path} holds no text")
    return text.replace("\r\n", "\n").replace("\r", "\n")
