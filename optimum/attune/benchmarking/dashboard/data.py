"""What the page's script is given: for each history, a column of values per benchmark, with one entry a run."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from ..compare import CONFIDENCE, THRESHOLD
from ..intervals import time_ratio
from ..matrix import MatrixRun, matrix_table
from ..results import OURS, Benchmark, ResultsError, Run
from .folder import histories, libraries_of, moment_of
from .regressions import Point, best_peer, find_regressions, speed_against

MAX_POINTS = 2_000_000


def page_data(runs: list[Run], skipped: list[str], matrices: Sequence[MatrixRun] = ()) -> dict[str, Any]:
    found = [(history, _points(history)) for history in histories(runs)]
    if sum(len(history) * len(rivals) for history, cases in found for rivals in cases.values()) > MAX_POINTS:
        raise ResultsError(f"the runs times their benchmarks exceed the limit of {MAX_POINTS:,}; name a subfolder")
    return {
        "threshold": THRESHOLD,
        "skipped": skipped,
        "setups": [_setup(*pair) for pair in found],
        "matrix": matrix_table(list(matrices)) if matrices else None,
    }


def _points(history: list[Run]) -> dict[str, dict[str, list[Point]]]:
    """By case and benchmark name, in the order of the latest run that has them."""
    cases: dict[str, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    for position in reversed(range(len(history))):
        together: dict[str, dict[str, Benchmark]] = defaultdict(dict)
        for benchmark in history[position].benchmarks:
            together[benchmark.case][benchmark.name] = benchmark
            cases[benchmark.case][benchmark.name].append(Point(position, benchmark, together[benchmark.case]))
    return {case: {name: points[::-1] for name, points in rivals.items()} for case, rivals in cases.items()}


def _setup(history: list[Run], cases: dict[str, dict[str, list[Point]]]) -> dict[str, Any]:
    among = sum(map(len, cases.values()))
    return {
        "machine": history[-1].machine,
        "libraries": libraries_of(history[-1]),
        "runs": [_run(run, position) for position, run in enumerate(history)],
        "cases": [_case(name, rivals, len(history), among) for name, rivals in cases.items()],
    }


def _run(run: Run, position: int) -> dict[str, Any]:
    moment = moment_of(run)
    return {
        "label": (run.commit[:7] if run.commit else f"run {position + 1}") + "*" * run.dirty,
        "subject": " ".join(filter(None, (run.subject, "(with uncommitted changes)" * run.dirty))),
        "date": moment and moment.date().isoformat(),
        "order": moment.timestamp() if moment else position,
    }


def _case(name: str, rivals: dict[str, list[Point]], runs: int, among: int) -> dict[str, Any]:
    latest = max((points[-1] for points in rivals.values()), key=lambda point: point.run)
    peer = best_peer(latest.case)
    return {
        "name": name,
        "last": latest.run,
        "best_peer": list(rivals).index(peer.name) if peer else None,
        "rivals": [_rival(points, runs, among) for points in rivals.values()],
    }


def _speed(point: Point) -> float | None:
    peer = best_peer(point.case)
    return speed_against(point.benchmark, peer) if peer else None


def _differs_from_peer(point: Point) -> bool:
    peer = best_peer(point.case)
    if peer is None:
        return False
    ratio = time_ratio(peer, point.benchmark, CONFIDENCE)
    return not ratio.low <= 1 <= ratio.high


def _rival(points: list[Point], runs: int, among: int) -> dict[str, Any]:
    def column(read: Callable[[Point], float | None]) -> list[float | None]:
        values: list[float | None] = [None] * runs
        for point in points:
            value = read(point)
            values[point.run] = value and float(f"{value:.4g}")
        return values

    latest = points[-1].benchmark
    findings = (f"{name}: {'yes' if fact else 'no'}" for name, fact in latest.facts.items() if isinstance(fact, bool))
    return {
        "name": latest.rival,
        "role": latest.role,
        "facts": ", ".join(findings).replace("_", " "),
        "median": column(lambda point: point.benchmark.median),
        "q1": column(lambda point: point.benchmark.q1),
        "q3": column(lambda point: point.benchmark.q3),
        "memory": column(lambda point: point.benchmark.peak_memory),
        "first_call": column(lambda point: point.benchmark.first_call),
        "ratio": column(_speed) if latest.role == OURS else None,
        "differs": latest.role == OURS and _differs_from_peer(points[-1]),
        "regressions": [
            {"base": base, "run": run, "ratio": ratio.estimate, "low": ratio.low, "high": ratio.high, "yardstick": by}
            for base, run, ratio, by in find_regressions(points, among)
        ],
    }
