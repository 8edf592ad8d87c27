"""Reads benchmark results: plain pytest-benchmark JSON, `bench --json`, or the stored form, which it also writes.

`load_run(path)` gives a `Run` for each, or raises `ResultsError` with the file's name and what is wrong. Files may
be UTF-8, UTF-16 or UTF-32, with or without a BOM, of up to `MAX_BYTES`.

Stored results are `perf/results/<run.setup>/<commit>.json`, and accepted ones `perf/baselines/<run.setup>.json`. The
form is `{"format": "attune-results", "version": 1}` plus the fields of `Run`, with "benchmarks" a list of the fields
of `Benchmark`. The summary (median, quartiles, rounds) is left out there when the samples are present.

In pytest-benchmark JSON the same facts are found as follows. All but the name and the times are optional.

| Field                                  | Source                                                                   |
|----------------------------------------|--------------------------------------------------------------------------|
| name                                   | `extra_info.attune` case and rival as "case: rival", else `fullname`     |
| case, rival                            | `extra_info.attune`, else `group` (or the name) and `name`               |
| samples                                | `stats.data`; a file saved without it gives the summary alone            |
| role, peak_memory, first_call,         | `extra_info.attune`                                                      |
| interleaving, batches, facts           |                                                                          |
| device, hardware, threads, versions    | `machine_info.attune`, else the CPU's brand and Python's version         |
| commit, dirty, commit_time, subject    | `commit_info` (`id`, `dirty`, `time`, `subject`)                         |
"""

import hashlib
import json
import math
import os
import re
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

FORMAT = "attune-results"
VERSION = 1
BENCH_FORMAT, BENCH_VERSION = "attune-bench", 1
WORK = "work"  # A fact. A peer whose work differs between two runs says nothing of the machine.
MAX_BYTES = 256 * 2**20
OURS, PEER, OTHER = "ours", "peer", "other"
Parsed = TypeVar("Parsed")
_SUMMARY = ("median", "q1", "q3", "rounds")
_QUARTILE_IN_SIGMAS = statistics.NormalDist().inv_cdf(0.75)


class ResultsError(ValueError):
    """Results cannot be used. The message names the file and the cause."""


@dataclass(frozen=True)
class Benchmark:
    """One rival on one case. Times are seconds per call."""

    name: str  # Unique in its run, and the same from run to run.
    case: str  # Rivals with the same case did the same work, so their times compare.
    rival: str
    median: float
    q1: float
    q3: float
    rounds: int
    samples: tuple[float, ...] = ()  # In the order taken. Empty if the file holds only a summary.
    role: str = OTHER  # OURS, PEER, or OTHER: a hardware bound, a row of a study, another project's benchmark.
    peak_memory: int | None = None  # Bytes above those held before the call.
    first_call: float | None = None  # In the measuring process, where kernel caches may be warm.
    interleaving: str | None = None  # Benchmarks that share this mark took sample i in the same round.
    batches: int | None = None  # The samples come from this many processes, as many from each.
    facts: dict[str, Any] = field(default_factory=dict)  # Further findings, such as "survives_ddp".

    @property
    def memory(self) -> int | None:
        """The peak, if it was measured. Zero is a meter that saw nothing, as when a CUDA graph is replayed."""
        return self.peak_memory or None

    @classmethod
    def from_samples(cls, samples: list[float] | tuple[float, ...], **fields: Any) -> "Benchmark":
        quartiles = statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else [samples[0]] * 3
        q1, median, q3 = quartiles
        return cls(median=median, q1=q1, q3=q3, rounds=len(samples), samples=tuple(samples), **fields)


@dataclass(frozen=True)
class Run:
    """Benchmarks of one revision on one machine. What a file does not say is None."""

    benchmarks: tuple[Benchmark, ...]
    commit: str | None = None
    dirty: bool = False
    commit_time: str | None = None  # ISO 8601, as is `time`.
    subject: str | None = None  # The first line of the commit's message.
    time: str | None = None
    device: str | None = None  # A torch device type.
    hardware: str | None = None  # The device's model name.
    threads: int | None = None  # Given for CPU runs only.
    versions: dict[str, str] = field(default_factory=dict)
    source: str | None = field(default=None, compare=False)  # The file's name in its folder. It is not stored.

    @property
    def machine(self) -> str:
        """The hardware in words. Times from different machines do not compare."""
        threads = f", {self.threads} thread{'s' * (self.threads != 1)}" if self.threads else ""
        return f"{self.hardware or 'unknown hardware'}{threads}"

    @property
    def setup(self) -> str:
        """The machine and the library versions, as a file name."""
        libraries = [f"{name}-{version}" for name, version in sorted(self.versions.items()) if name != "python"]
        return "_".join(file_name_part(part) for part in (self.machine, *libraries))


def file_name_part(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", re.sub(r"\((r|tm)\)", "", text.lower())).strip("-.")


def parse_commit(line: str) -> dict[str, Any]:
    """Fields of `Run` from a line of `git log --format='%H %cI %s'`, of which only the hash is needed."""
    match = re.fullmatch(r"([0-9a-f]{7,64})(?: (\d{4}-\S+))?(?: (.*))?", line.strip())
    if not match:
        raise ValueError(f"a commit is given as 'HASH [ISO-TIME] [SUBJECT]', got {line!r}")
    return dict(zip(("commit", "commit_time", "subject"), match.groups(), strict=True))


def load_run(path: str | os.PathLike[str]) -> Run:
    """Read a results file of any form."""
    return load_json(path, parse_run)


def load_json(path: str | os.PathLike[str], parse: Callable[[Any], Parsed]) -> Parsed:
    """What `parse` makes of a file's JSON. Every problem becomes a `ResultsError` that names the file."""
    try:
        with open(path, "rb") as file:
            content = b"" if (too_large := os.fstat(file.fileno()).st_size > MAX_BYTES) else file.read(MAX_BYTES + 1)
        if too_large or len(content) > MAX_BYTES:
            raise ResultsError(f"larger than the limit of {MAX_BYTES // 2**20} MiB")
        if not content.strip():
            raise ResultsError("the file is empty")
        return parse(json.loads(content))  # Given bytes, json finds the encoding and drops a BOM.
    except OSError as error:
        problem = error.strerror or str(error)
    except ResultsError as error:
        problem = str(error)
    except UnicodeDecodeError:
        problem = "not UTF-8, UTF-16 or UTF-32 text"
    except (ValueError, RecursionError) as error:
        problem = f"not valid JSON: {error}"
    raise ResultsError(f"{os.fspath(path)}: {problem}")


def save_run(run: Run, path: str | os.PathLike[str]) -> None:
    """Write the stored form, one benchmark a line."""
    header = {"format": FORMAT, "version": VERSION, **_without_blanks(vars(run))}
    header = {name: value for name, value in header.items() if name not in ("benchmarks", "source")}
    lines = [json.dumps(_stored(benchmark), separators=(",", ":")) for benchmark in run.benchmarks]
    write_whole(Path(path), json.dumps(header)[:-1] + ', "benchmarks": [\n' + ",\n".join(lines) + "\n]}\n")


def write_whole(path: Path, text: str) -> None:
    """An older file is replaced only by a complete one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text)
    partial.replace(path)


def _stored(benchmark: Benchmark) -> dict[str, Any]:
    fields = asdict(benchmark)
    if benchmark.samples:
        fields = {name: value for name, value in fields.items() if name not in _SUMMARY}
    fields["samples"] = [float(f"{sample:.5g}") for sample in benchmark.samples]
    fields["first_call"] = benchmark.first_call and float(f"{benchmark.first_call:.3g}")
    return _without_blanks(fields)


def _without_blanks(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, [], {})}


def parse_run(document: object) -> Run:
    """A `Run` from decoded JSON of any form."""
    if isinstance(document, dict) and document.get("format") == BENCH_FORMAT:
        document = _stored_bench(document)
    if not isinstance(document, dict) or not isinstance(document.get("benchmarks"), list):
        raise ResultsError('not benchmark results: there is no "benchmarks" list')
    stored = document.get("format") == FORMAT
    if stored and document.get("version") != VERSION:
        raise ResultsError(f"results format {document.get('version')!r} is not known; upgrade optimum-attune")
    benchmarks: dict[str, Benchmark] = {}
    for position, entry in enumerate(document["benchmarks"], 1):
        try:
            if not isinstance(entry, dict):
                raise ResultsError("it must be an object")
            benchmark = _benchmark(entry if stored else _flat_benchmark(entry))
            if benchmarks.setdefault(benchmark.name, benchmark) is not benchmark:
                raise ResultsError("its name appears twice")
        except ResultsError as error:
            name = entry.get("name") if isinstance(entry, dict) else None
            raise ResultsError(f"benchmark {position}{f' ({name!r:.100})' if name else ''}: {error}") from None
    if not benchmarks:
        raise ResultsError("it holds no benchmarks")
    fields = document if stored else _flat_run(document)
    return Run(
        tuple(benchmarks.values()),
        **{name: _text(fields, name) for name in ("commit", "commit_time", "subject", "time", "device", "hardware")},
        dirty=bool(_optional(fields, "dirty", bool)),
        threads=_count(fields, "threads"),
        versions={_encodable(name): _encodable(str(value)) for name, value in _table(fields, "versions").items()},
    )


def _stored_bench(document: dict[str, Any]) -> dict[str, Any]:
    """What `bench --json` prints, in the stored form: each task is a case, with stock as the peer."""
    if document.get("version") != BENCH_VERSION:
        raise ResultsError(f"bench format {document.get('version')!r:.40} is not known; upgrade optimum-attune")
    tasks, benchmarks = _table(document, "tasks"), []
    for name in tasks:
        task = _table(tasks, name)
        rows, length, new_tokens = (_count(document, size) for size in ("batch_size", "length", "new_tokens"))
        sizes = f"B{rows} T{length}" + f" +{new_tokens}" * (name == "generation")
        case = " ".join(filter(None, (_text(document, "model"), name, sizes, _text(document, "dtype"))))
        # The two sides of a task took turns, and no other run has their samples.
        samples = [_table(task, side).get("samples") for side in ("stock", "patched")]
        rounds = hashlib.sha256(json.dumps(samples).encode()).hexdigest()[:8]
        for rival, role in (("stock", PEER), ("patched", OURS)):
            side = _table(task, rival)
            benchmark: dict[str, Any] = {"name": f"{case}: {rival}", "case": case, "rival": rival, "role": role}
            benchmark |= {"interleaving": rounds, "samples": side.get("samples"), "median": side.get("seconds")}
            benchmark |= {"peak_memory": side.get("peak_memory"), "facts": {WORK: document.get("parameters")}}
            if role == OURS and "agrees" in _table(task, "agreement"):
                benchmark["facts"]["agrees_with_stock"] = task["agreement"]["agrees"]
            benchmarks.append(benchmark)
    return {
        **document,
        "format": FORMAT,
        "version": VERSION,
        "benchmarks": benchmarks,
        "device": (_text(document, "device") or "").partition(":")[0],
        "versions": {name: version for name, version in _table(document, "versions").items() if version},
    }


def _flat_run(document: dict[str, Any]) -> dict[str, Any]:
    """pytest-benchmark's facts about a run, under the stored form's names."""
    machine, commit = _table(document, "machine_info"), _table(document, "commit_info")
    cpu = machine["cpu"] if isinstance(machine.get("cpu"), dict) else {"brand": machine.get("cpu")}
    return {
        "commit": None if commit.get("id") in ("unversioned", "unknown") else commit.get("id"),
        "dirty": commit.get("dirty"),
        "commit_time": commit.get("time"),
        "subject": commit.get("subject"),
        "time": document.get("datetime"),
        "hardware": cpu.get("brand_raw") or cpu.get("brand") or machine.get("processor") or machine.get("machine"),
        "versions": {"python": machine["python_version"]} if machine.get("python_version") else {},
        **_table(machine, "attune"),
    }


def _flat_benchmark(entry: dict[str, Any]) -> dict[str, Any]:
    """One of pytest-benchmark's entries, under the stored form's names."""
    stats, ours = _table(entry, "stats"), _table(_table(entry, "extra_info"), "attune")
    fields = {
        "name": f"{ours['case']}: {ours['rival']}" if {"case", "rival"} <= ours.keys() else entry.get("fullname"),
        "case": None if entry.get("group") is None else str(entry["group"]),
        "rival": entry.get("name"),
        "samples": stats.get("data"),
        **{name: stats.get(name) for name in (*_SUMMARY, "mean", "stddev")},
        **ours,
    }
    return {**fields, "name": fields["name"] or entry.get("name")}


def _benchmark(entry: dict[str, Any]) -> Benchmark:
    name = _text(entry, "name")
    if name is None:
        raise ResultsError("it has no name")
    fields: dict[str, Any] = {
        "name": name,
        "case": _text(entry, "case") or name,
        "rival": _text(entry, "rival") or name,
        "role": entry["role"] if entry.get("role") in (OURS, PEER) else OTHER,
        "peak_memory": _count(entry, "peak_memory"),
        "first_call": _seconds(entry, "first_call"),
        "interleaving": _text(entry, "interleaving"),
        "batches": _count(entry, "batches"),
        "facts": _table(entry, "facts"),
    }
    if samples := _optional(entry, "samples", list):
        for sample in samples:
            if not _is_time(sample):
                raise ResultsError(f"a sample must be a finite number of seconds, not negative, got {sample!r:.40}")
        if fields["batches"] and len(samples) % fields["batches"]:
            raise ResultsError(f"{len(samples)} samples do not divide into {fields['batches']} batches")
        benchmark = Benchmark.from_samples(samples, **fields)
    else:
        benchmark = Benchmark(**_summary(entry), **fields)
    if benchmark.median == 0:
        raise ResultsError("its median time is zero")
    return benchmark


def _summary(entry: dict[str, Any]) -> dict[str, Any]:
    median, q1, q3, mean, stddev = (_seconds(entry, name) for name in ("median", "q1", "q3", "mean", "stddev"))
    median = mean if median is None else median
    if median is None:
        raise ResultsError("it has no samples, median or mean")
    rounds = _count(entry, "rounds") or 1
    if q1 is None or q3 is None:
        spread = _QUARTILE_IN_SIGMAS * (stddev or 0.0)
        q1, q3, rounds = max(median - spread, 0.0), median + spread, 1 if stddev is None else rounds
    return {"median": median, "q1": q1, "q3": q3, "rounds": rounds}


def _optional(fields: dict[str, Any], name: str, kind: type) -> Any:
    value = fields.get(name)
    if value is not None and not isinstance(value, kind):
        expected = {str: "text", bool: "true or false", list: "a list", dict: "an object"}[kind]
        raise ResultsError(f'"{name}" must be {expected}, got {value!r:.40}')
    return value


def _table(fields: dict[str, Any], name: str) -> dict[str, Any]:
    return _optional(fields, name, dict) or {}


def _text(fields: dict[str, Any], name: str) -> Any:
    return _encodable(_optional(fields, name, str) or "") or None


def _encodable(text: str) -> str:
    """JSON can hold lone surrogates, which no output can."""
    return text.encode(errors="backslashreplace").decode()


def _is_time(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and (1e-30 < value < 1e30 or value == 0)


def _seconds(fields: dict[str, Any], name: str) -> float | None:
    value = fields.get(name)
    if value is not None and not _is_time(value):
        raise ResultsError(f'"{name}" must be a finite number of seconds, not negative, got {value!r:.40}')
    return value


def _count(fields: dict[str, Any], name: str) -> int | None:
    value = fields.get(name)
    if value is None:
        return None
    if not _is_time(value) or value != math.floor(value):
        raise ResultsError(f'"{name}" must be a whole number, not negative, got {value!r:.40}')
    return int(value)
