"""The answer that the page opens with and `--json` prints: what regressed, what is behind, what cannot be judged."""

import math
from collections.abc import Iterator
from typing import Any

from ..results import OURS, ResultsError, Run
from ..verdicts import NOISY, SLOWER, THRESHOLD, judge
from .commits import Repository
from .folder import histories, libraries_of
from .history import History, Step
from .peers import best_peer, speed_against

FORMAT, VERSION = "attune-dashboard", 1
MAX_POINTS = 2_000_000
Entry = dict[str, Any]


def judged_histories(runs: list[Run], threshold: float = THRESHOLD) -> list[History]:
    found = histories(runs)
    if sum(len(runs) * len({it.name for run in runs for it in run.benchmarks}) for runs in found) > MAX_POINTS:
        raise ResultsError(f"the runs times their benchmarks exceed the limit of {MAX_POINTS:,}; name a subfolder")
    return [History(history, threshold) for history in found]


def summarise(judged: list[History], repository: Repository | None = None) -> dict[str, list[Entry]]:
    """Each list has the worst first. Regressions that a later run made good come last."""
    repository = repository or Repository()
    verdicts = [(history, found) for history in judged for found in history.verdicts.values()]
    regressions = [
        {**_step(history, step, repository), "recovered": step.recovered}
        for history, found in verdicts
        for step in found.regressions
    ]
    latest = [(history, step) for history, found in verdicts for step in found.latest]
    noisy = [_step(history, step, repository) for history, step in latest if step.judgement.verdict == NOISY]
    once = [
        _place(history, name, history.positions[name][-1])
        for history in judged
        for name, found in history.verdicts.items()
        if not found.latest
    ]
    return {
        "regressions": sorted(regressions, key=lambda entry: (entry["recovered"], -entry["ratio"])),
        "behind_peer": sorted((it for history in judged for it in _behind(history)), key=lambda it: it["speed"]),
        "too_noisy": sorted(noisy, key=lambda entry: -entry["ratio"]),
        "measured_once": once,
    }


def rounded(value: float | None) -> float | None:
    return float(f"{value:.4g}") if value is not None and math.isfinite(value) else None


def _place(history: History, name: str, position: int) -> Entry:
    run = history.runs[position]
    return {
        "benchmark": name,
        "device": run.machine,
        "libraries": libraries_of(run),
        "commit": run.commit,
        "subject": run.subject,
        "file": run.source,
        "position": position,
    }


def _step(history: History, step: Step, repository: Repository) -> Entry:
    base, judgement = history.runs[step.base], step.judgement
    return {
        **_place(history, judgement.head.name, step.run),
        "previous_commit": base.commit,
        "previous_file": base.source,
        "previous_position": step.base,
        "commits": repository.between(base.commit, history.runs[step.run].commit),
        "metric": judgement.metric,
        "ratio": rounded(judgement.ratio.estimate),
        "low": rounded(judgement.ratio.low),
        "high": rounded(judgement.ratio.high),
        "cause": judgement.cause,
        "remark": judgement.remark,
    }


def _behind(history: History) -> Iterator[Entry]:
    """Our first implementation stands for a case, in the latest run that has it."""
    latest = {name: (i, case) for i, cases in enumerate(history.cases) for name, case in cases.by_case.items()}
    for position, case in latest.values():
        ours, peer = next((one for one in case if one.role == OURS), None), best_peer(case)
        if ours and peer and judge(peer, ours, history.threshold).verdict == SLOWER:
            speed = rounded(speed_against(ours, peer))
            yield {**_place(history, ours.name, position), "peer": peer.rival, "speed": speed}
