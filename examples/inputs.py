"""What every example reads: its command line, its data and its tokenizer."""

import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, HfArgumentParser, PreTrainedTokenizerBase

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
PAIRS, TEXTS = "pairs", "texts"
FIELDS = {PAIRS: ("prompt", "chosen", "rejected"), TEXTS: ("text",)}
MAX_BYTES = 2**30  # Every process holds all the rows in memory.

Row = dict[str, str]


def add_inputs(parser: ArgumentParser, kind: str, model: str = SMOLLM2) -> None:
    parser.add_argument("--model", default=model, help="a name on the Hub, or a folder")
    parser.add_argument(
        "--data",
        type=Path,
        default=Path(__file__).parent / "made_up" / f"{kind}.jsonl",
        help=f"JSON Lines with {', '.join(FIELDS[kind])}; by default, a few made-up rows",
    )


def trainer_arguments(config: type, kind: str, **defaults: Any) -> tuple[Any, Namespace]:
    """The trainer's config, each field of which is a flag, and then --model and --data."""
    parser = HfArgumentParser(config)
    add_inputs(parser, kind)
    has_gpu = torch.cuda.is_available()
    parser.set_defaults(use_cpu=not has_gpu, bf16=has_gpu, per_device_train_batch_size=4, logging_steps=1, **defaults)
    return parser.parse_args_into_dataclasses()


def read_rows(path: Path, kind: str) -> list[Row]:
    """Ends the program, naming the line, if the file is not JSON Lines with the fields of `kind`."""
    rows = []
    try:
        if path.stat().st_size > MAX_BYTES:
            sys.exit(f"{path}: larger than {MAX_BYTES:,} bytes; stream it with the datasets library instead")
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    rows.append(_row(line, FIELDS[kind], f"{path}, line {number}"))
    except OSError as error:
        sys.exit(f"{path}: {error.strerror}")
    except UnicodeDecodeError:
        sys.exit(f"{path}: not UTF-8 text")
    return rows or sys.exit(f"{path}: has no rows")


def _row(line: str, fields: tuple[str, ...], place: str) -> Row:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        row = None
    if not isinstance(row, dict):
        sys.exit(f"{place}: each line must be one JSON object")
    for field in fields:
        if not isinstance(row.get(field), str) or not row[field]:
            sys.exit(f'{place}: "{field}" must be a string that is not empty')
        try:
            row[field].encode()
        except UnicodeEncodeError:
            sys.exit(f'{place}: "{field}" holds half of a surrogate pair')
    return {field: row[field] for field in fields}


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer
