"""What the page's script is given: for each history, a column of values per benchmark, with one entry a run."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from ..matrix import MatrixRun, matrix_table
from ..results import OURS, Benchmark, Run
from ..verdicts import FASTER, SLOWER, THRESHOLD, judge
from .commits import Repository
from .folder import libraries_of, moment_of
from .history import History
from .peers import best_peer, speed_against
from .summary import judged_histories, rounded, summarise


def page_data(
    runs: list[Run],
    skipped: list[str],
    matrices: Sequence[MatrixRun] = (),
    threshold: float = THRESHOLD,
    repository: Repository | None = None,
) -> dict[str, Any]:
    judged = judged_histories(runs, threshold)
    return {
        "threshold": threshold,
        "skipped": skipped,
        "summary": summarise(judged, repository),
        "setups": [_setup(history) for history in judged],
        "matrix": matrix_table(list(matrices)) if matrices else None,
    }


def _setup(history: History) -> dict[str, Any]:
    cases = defaultdict(list)
    for name, positions in history.positions.items():
        cases[history.cases[positions[-1]].by_name[name].case].append(name)
    return {
        "machine": history.runs[-1].machine,
        "libraries": libraries_of(history.runs[-1]),
        "runs": [_run(run, position) for position, run in enumerate(history.runs)],
        "cases": [_case(history, case, names) for case, names in cases.items()],
    }


def _run(run: Run, position: int) -> dict[str, Any]:
    moment = moment_of(run)
    file = run.source and run.source.rpartition(".")[0][-24:]
    return {
        "label": (run.commit[:7] if run.commit else file or f"run {position + 1}") + "*" * run.dirty,
        "commit": run.commit,
        "subject": " ".join(filter(None, (run.subject, "(with uncommitted changes)" * run.dirty))),
        "date": moment and moment.date().isoformat(),
    }


def _case(history: History, case: str, names: list[str]) -> dict[str, Any]:
    peers = [best_peer(cases.by_case.get(case, ())) for cases in history.cases]
    return {
        "name": case,
        "last": max(history.positions[name][-1] for name in names),
        "best_peers": [names.index(peer.name) if peer and peer.name in names else None for peer in peers],
        "rivals": [_implementation(history, name, peers) for name in names],
    }


def _implementation(history: History, name: str, peers: list[Benchmark | None]) -> dict[str, Any]:
    measured = [cases.by_name.get(name) for cases in history.cases]

    def column(read: Callable[[Benchmark], float | None]) -> list[float | None]:
        return [rounded(read(benchmark)) if benchmark else None for benchmark in measured]

    last = history.positions[name][-1]
    latest, peer = history.cases[last].by_name[name], peers[last]
    is_ours = latest.role == OURS
    findings = (f"{name}: {'yes' if fact else 'no'}" for name, fact in latest.facts.items() if isinstance(fact, bool))
    steps = history.verdicts[name].latest if name in history.verdicts else []
    return {
        "benchmark": name,
        "name": latest.rival,
        "role": latest.role,
        "facts": ", ".join(findings).replace("_", " "),
        "median": column(lambda benchmark: benchmark.median),
        "q1": column(lambda benchmark: benchmark.q1),
        "q3": column(lambda benchmark: benchmark.q3),
        "memory": column(lambda benchmark: benchmark.memory),
        "first_call": column(lambda benchmark: benchmark.first_call),
        "ratio": [one and best and rounded(speed_against(one, best)) for one, best in zip(measured, peers, strict=True)]
        if is_ours
        else None,
        "differs": bool(is_ours and peer and judge(peer, latest, history.threshold).verdict in (SLOWER, FASTER)),
        "latest": [
            {"run": run, "metric": judgement.metric, "verdict": judgement.verdict, "remark": judgement.remark}
            for _, run, judgement, _ in steps
        ],
    }
