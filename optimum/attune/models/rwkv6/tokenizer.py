"""RWKV's "World" tokenizer: the longest token that matches the text's next bytes, again and again."""

import os
import re
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizer

from .vocabulary import read_vocabulary, write_vocabulary

END_OF_TEXT = "<s>"
_NUMBERED_FILE, _BARE_FILE = "rwkv_vocab_v20230424.txt", "vocab.txt"
# transformers wants tokens as strings. A byte that is no whole character becomes a lone surrogate, and back.
_LOSSLESS = ("utf-8", "surrogateescape")


class Rwkv6Tokenizer(PreTrainedTokenizer):
    """The World tokenizer, as the models were trained with it. It adds no token, and decoding gives the text back.

    Args:
        vocab_file: The path of `rwkv_vocab_v20230424.txt` or of `vocab.txt`.
        add_bos_token: Whether to put `bos_token` before each text after all.
        add_eos_token: Whether to put `eos_token` after it.
    """

    vocab_files_names = {"vocab_file": _NUMBERED_FILE, "bare_vocab_file": _BARE_FILE}  # noqa: RUF012
    model_input_names = ["input_ids", "attention_mask"]  # noqa: RUF012
    _saved_as = _NUMBERED_FILE

    def __init__(self, vocab_file: str | os.PathLike[str] | None = None, **kwargs: Any) -> None:
        bare_file = kwargs.pop("bare_vocab_file", None)
        if not (path := vocab_file or bare_file):
            raise ValueError(f"the World tokenizer needs {_NUMBERED_FILE} or {_BARE_FILE}, and found neither")
        self._pieces = read_vocabulary(path)
        self._tokens = [END_OF_TEXT, *(piece.decode(*_LOSSLESS) for piece in self._pieces)]
        self._ids = {token: index for index, token in enumerate(self._tokens)}
        # Every start of a token, with 0 unless it is a token itself.
        self._starts = {piece[:end]: 0 for piece in self._pieces for end in range(2, len(piece))}
        self._starts.update((piece, index) for index, piece in enumerate(self._pieces, start=1))
        kwargs.pop("auto_map", None)  # It names code that is neither run nor saved with the tokenizer.
        for role in ("bos_token", "eos_token", "unk_token", "pad_token"):
            kwargs[role] = kwargs.get(role) or END_OF_TEXT
        if pattern := "_".join(end for end in ("bos", "eos") if kwargs.pop(f"add_{end}_token", False)):
            kwargs["special_tokens_pattern"] = pattern
        # A repository may ask for spaces to be cleaned up only because that was transformers' default.
        super().__init__(**{**kwargs, "clean_up_tokenization_spaces": False})
        if "special_tokens_pattern" in kwargs:  # transformers saves neither the flags nor the pattern.
            self.init_kwargs["special_tokens_pattern"] = kwargs["special_tokens_pattern"]

    @property
    def vocab_size(self) -> int:
        return len(self._tokens)

    def get_vocab(self) -> dict[str, int]:
        return {**self._ids, **self._added_tokens_encoder}

    def _tokenize(self, text: str, **kwargs: Any) -> list[str]:
        data, tokens, start = text.encode(*_LOSSLESS), [], 0
        while start < len(data):
            longest = 0
            for end in range(start + 1, len(data) + 1):
                if (index := self._starts.get(data[start:end])) is None:
                    break
                longest = index or longest
            tokens.append(self._tokens[longest])
            start += len(self._pieces[longest - 1])
        return tokens

    def _convert_token_to_id(self, token: str) -> int:
        return self._ids.get(token, 0)

    def _convert_id_to_token(self, index: int) -> str:
        return self._tokens[index] if 0 <= index < len(self._tokens) else ""  # The models have a few ids to spare.

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return "".join(tokens).encode(*_LOSSLESS).decode(errors="replace")

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        path = Path(save_directory, f"{filename_prefix}-{self._saved_as}" if filename_prefix else self._saved_as)
        write_vocabulary(path, self._pieces, numbered=self._saved_as == _NUMBERED_FILE)
        return (str(path),)


class Rwkv5Tokenizer(Rwkv6Tokenizer):
    """The variant that older repositories name. It strips the text, splits it before each space and puts id 0 first."""

    _saved_as = _BARE_FILE

    def __init__(self, vocab_file: str | os.PathLike[str] | None = None, **kwargs: Any) -> None:
        super().__init__(vocab_file, **kwargs)
        self.special_tokens_pattern = "bos_eos" if self.special_tokens_pattern in ("eos", "bos_eos") else "bos"

    def _tokenize(self, text: str, **kwargs: Any) -> list[str]:
        words = re.split("(?= )", text.strip(" \t\n\r\v\f"))
        return [token for word in words for token in Rwkv6Tokenizer._tokenize(self, word)]
