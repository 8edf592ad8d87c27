"""The sweep's result as a file, and as the table in docs/supported-models.md."""

import json
from pathlib import Path

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .examination import FAILED, NOT_RUN, PAIR_LOSS, PASSED

FORMAT_VERSION = 1
ROOT = Path(__file__).parents[2]
RECORD, PAGE = ROOT / "perf" / "sweep.json", ROOT / "docs" / "supported-models.md"
MARK = "<!-- What follows is written by `make sweep`. -->\n"
_PAIR = {None: "works", "broadcast": "**fails**", "backward": "**fails**, even without DDP"}
_COLUMNS = [
    "Model type",
    "Attention",
    "Padding",
    "Documents",
    "Layers",
    "Experts",
    "Loss",
    "Decoding",
    "Constants",
    "Stock's pair loss",
]
_MEASURES = {
    "outputs": "Outputs",
    "gradients": "Gradients",
    "loss": "Loss and its gradients",
    "generation": "Logits in `generate`",
    "decoding": "Logits in `generate`, on simulated graphs",
}


def as_text(versions, rows):
    """One line for each type, so that two records compare well."""
    types = ",\n".join(f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in rows.items())
    return f'{{"version": {FORMAT_VERSION}, "ran_on": {json.dumps(versions)}, "types": {{\n{types}\n}}}}\n'


def load(path):
    record = json.loads(path.read_text(encoding="utf-8-sig"))
    if record.get("version") != FORMAT_VERSION:
        raise ValueError(f"{path} has format version {record.get('version')!r}, and only {FORMAT_VERSION} is known")
    return record


def page_for(record):
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + markdown(record)


def markdown(record):
    by_status = {status: {} for status in (PASSED, FAILED, NOT_RUN)}
    for name, row in record["types"].items():
        by_status[row["status"]][name] = row
    passed = by_status[PASSED]
    versions = ", ".join(f"{name} {version}" for name, version in record["ran_on"].items())
    counts = ", ".join(f"{len(rows)} {status}" for status, rows in by_status.items())
    causes = [row["stock_pair_fault"] for row in passed.values()]
    left = ", ".join(_code(name) for name, row in passed.items() if PAIR_LOSS in row.get("skipped", ()))
    exception = f" but {left}, which [has BatchNorm](fast-paths.md#constants)" if left else ""
    parts = [
        "## Result",
        f"Run on the CPU in float32, with {versions}. Of {len(record['types'])} types: {counts}.",
        f"Among those that passed, the broadcast breaks stock's pair loss in {causes.count('broadcast')}, and stock's "
        f"backward pass fails even without it in {causes.count('backward')}. Patched, the pair loss works in all"
        f"{exception}.",
        _table(["Against stock", "Types", "Relative error"], _errors(passed)),
        f"Of the {len(causal_types(passed))} causal types that use transformers' attention interface:",
        _table(
            ["Fast path", "Types", "Share"],
            [[name.capitalize(), str(count), f"{share:.0%}"] for name, (count, share) in coverage(passed).items()],
        ),
    ]
    if named := [_code(name) for name, row in passed.items() if row.get("cache_fault") == "named"]:
        parts.append(
            f"In {len(named)} types, backward fails through a carried cache, which is written in place. `patch` does "
            f"not repair that, and [`check`](debugging.md#check) names the line in each: {', '.join(named)}."
        )
    parts += ["## Types", _table(_COLUMNS, [_cells(name, row) for name, row in passed.items()])]
    for status, title in ((FAILED, "Failed"), (NOT_RUN, "Not run")):
        if rows := by_status[status]:
            reasons = [[_code(name), _code(row["reason"])] for name, row in rows.items()]
            parts += [f"## {title}", _table(["Model type", "Reason"], reasons)]
    return "".join(f"\n{part}\n" for part in parts)


def causal_types(passed):
    return [
        row
        for name, row in passed.items()
        if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and "attention" in row["patches"]
    ]


def coverage(passed):
    """For each fast path, the number and share of those types in which it was seen to run."""
    rows = causal_types(passed)
    counts = {
        path: sum(path in row.get("ran", ()) for row in rows) for path in ("padding", "layers", "loss", "decoding")
    }
    return {path: (count, count / max(1, len(rows))) for path, count in counts.items()}


def _cells(name, row):
    ran, patches = row.get("ran", {}), row["patches"]
    padding = "padding" in ran and ("feed-forward" if "feed-forward only" in ran else "layers")
    repair = next((it for it in ("rwkv4", "xlstm") if it in patches), "attention" in patches)
    paths = [repair, padding, "documents" in patches, ", ".join(ran.get("parts", ()))]
    paths += [*(path in ran for path in ("experts", "loss", "decoding")), "constant" in patches]
    return [_code(name), *("yes" if it is True else it or "" for it in paths), _PAIR[row["stock_pair_fault"]]]


def _errors(passed):
    measures = [(key, label, "at most", max) for key, label in _MEASURES.items()]
    for key, label, bound, worst in [*measures, ("planted", "Outputs, with the planted fault", "at least", min)]:
        if errors := [row["errors"][key] for row in passed.values() if key in row["errors"]]:
            yield [label, str(len(errors)), f"{bound} {worst(errors):.1e}"]


def _table(heads, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))


def _code(text):
    """An error's words must not become markup."""
    return "`" + " ".join(text.split()).replace("`", "'").replace("|", "\\|") + "`"
