"""`optimum-cli attune info`: devices, versions, and the backend of each operation."""

import itertools
from argparse import ArgumentParser, Namespace
from typing import Any, NamedTuple

import torch
from rich.table import Table
from rich.text import Text

from ..backends import registry
from ..backends.base import Call
from ..benchmarking.environment import describe, versions
from ..benchmarking.inventory import present_devices, usual_dtype
from . import print_json
from ._console import device_words, section, table

FORMAT, VERSION = "attune-info", 1
HEAD_SIZE = 128


class Use(NamedTuple):
    """A common kind of call."""

    operation: str
    name: str
    features: tuple[str, ...]


_TRAINING = ("causal", "grouped_heads", "backward")
USES = (
    Use("attention", "training", _TRAINING),
    Use("attention", "training, padded", (*_TRAINING, "key_mask")),
    Use("attention", "training, packed", (*_TRAINING, "cu_seqlens")),
    Use("attention", "training, window and soft cap", (*_TRAINING, "window", "softcap")),
    Use("attention", "encoder, bias and dropout", ("key_mask", "bias", "dropout", "backward")),
    Use("attention", "decoding", ("grouped_heads", "unequal_lengths", "short_query")),
    # Programs may look a call up by its use alone, so no two have one name.
    *(
        Use(operation, f"{operation} {name}", features)
        for operation in ("wkv4", "wkv6", "gsa", "gated_delta_rule")
        for name, features in (("training", ("backward",)), ("decoding", ("initial_state", "final_state", "one_token")))
    ),
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def run(args: Namespace) -> int:
    requested = registry.requested_name()
    devices = [
        {**describe(device), "calls": [_choice(use, device, requested) for use in USES]} for device in present_devices()
    ]
    facts = {"versions": versions(), "requested_backend": requested, "devices": devices}
    if args.json:
        print_json(FORMAT, VERSION, facts)
    else:
        _show(facts)
    return 0


def _choice(use: Use, device: torch.device, requested: str | None) -> dict[str, Any]:
    dtype = usual_dtype(device)
    head_size = 1 if use.operation == "wkv4" else HEAD_SIZE
    call = Call(use.operation, device, dtype, head_size, head_size, frozenset(use.features))
    try:
        chosen = registry.chosen_name(call)
    except registry.BackendError:
        chosen = None
    return {
        "operation": use.operation,
        "use": use.name,
        "dtype": str(dtype).removeprefix("torch."),
        "head_dim": head_size,
        "features": sorted(use.features),
        "chosen": chosen,
        "others": [
            {"backend": verdict.backend, "can_run": not verdict.reasons, "why_not": _why_not(verdict, requested)}
            for verdict in registry.verdicts(call)
            if verdict.backend != chosen
        ],
    }


def _why_not(verdict: registry.Verdict, requested: str | None) -> str:
    if verdict.reasons:
        return "; ".join(verdict.reasons)
    if requested:
        return f"{registry.ENVIRONMENT_VARIABLE} asks for {requested}"
    return "runs only by name" if verdict.priority is None else "can run, but ranks lower"


def _show(facts: dict[str, Any]) -> None:
    listing = table("", "")
    for name, version in facts["versions"].items():
        listing.add_row(name, version or "not installed")
    section("Versions", "", listing)

    for device in facts["devices"]:
        operations = itertools.groupby(device["calls"], key=lambda call: call["operation"])
        section(device["device"], device_words(device), *(_choices(list(calls)) for _, calls in operations))


def _choices(calls: list[dict[str, Any]]) -> Table:
    """A row for each use. What is said of a backend for every use is said once, below them."""
    reasons = [
        [(other["backend"], reason) for other in call["others"] for reason in other["why_not"].split("; ")]
        for call in calls
    ]
    always = [reason for reason in reasons[0] if all(reason in own for own in reasons)]
    first = calls[0]
    size = f", head size {first['head_dim']}" if first["head_dim"] > 1 else ""
    title = f"{first['operation']} ({first['dtype']}{size})"
    choices = table(title, "Backend", "Why not the others")
    for call, own in zip(calls, reasons, strict=True):
        backend = Text(call["chosen"], "bold green") if call["chosen"] else Text("none", "bold red")
        use = call["use"].removeprefix(f"{call['operation']} ")
        choices.add_row(use, backend, _reason_lines([reason for reason in own if reason not in always]))
    if always:
        choices.add_row(Text("all of these", "dim"), "", _reason_lines(always))
    return choices


def _reason_lines(reasons: list[tuple[str, str]]) -> Text:
    by_backend = itertools.groupby(reasons, key=lambda pair: pair[0])
    return Text("\n".join(f"{name}: {'; '.join(reason for _, reason in own)}" for name, own in by_backend), "dim")
