"""How often the dashboard is right: `python -m perf.experiment.histories`. `histories.json` holds the recorded run.

Slowdowns are planted in the recorded histories, one benchmark at a time, in three kinds of added run:

- "same rounds": the benchmark's latest run again. Its noise widens the intervals, and does not move the estimate.
- "redrawn rounds": each case's rounds are drawn anew, with replacement.
- "measured again": a real repeat of the same code, from `repeats/`. It alone has the noise between runs.

Every added run has a commit of its own, so the dashboard is not told that the code is the same.
"""

import argparse
import itertools
import json
import random
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from optimum.attune.benchmarking.dashboard.folder import histories, read_folder
from optimum.attune.benchmarking.dashboard.history import History
from optimum.attune.benchmarking.results import OURS, Benchmark, Run
from optimum.attune.benchmarking.verdicts import SLOWER, TIME

from .. import store

FACTORS = (2.0, 1.25, 1.1)
DRAWS = 10
REPEATS = Path(__file__).with_name("repeats")
# Recorded in perf/results five minutes apart. The package's code is the same in both.
SAME_CODE = ("1cc534b", "a4ac11d")
FIRST_RELEASE = ("820426b", "8d4ddfa", *SAME_CODE, "a84a2dc", "2f19514", "d02668f", "18a2b94", "4ca6b90", "1e81117")
Trial = tuple[list[Run], Run, str]  # A history, the run to add, and the benchmark to slow down in it.


def first_release_runs() -> list[Run]:
    """A fixed set, so that the figures change with the rule and not with each new recording."""
    return [run for run in read_folder(store.RESULTS)[0] if (run.commit or "").startswith(FIRST_RELEASE)]


def _with_samples(benchmark: Benchmark, samples: list[float], **changes: Any) -> Benchmark:
    kept = {name: value for name, value in vars(benchmark).items() if name not in ("median", "q1", "q3", "rounds")}
    return Benchmark.from_samples(**{**kept, "samples": samples, **changes})


def as_another_commit(run: Run) -> Run:
    commit = uuid.uuid4().hex
    marked = (replace(it, interleaving=it.interleaving and commit + it.interleaving) for it in run.benchmarks)
    return replace(run, commit=commit, benchmarks=tuple(marked))


def redrawn(run: Run, chance: random.Random) -> Run:
    """A single round has no others to draw from, so it moves as a random round of another benchmark does."""
    deviations = [sample / it.median for it in run.benchmarks if it.rounds > 1 for sample in it.samples]
    rounds = {it.case: chance.choices(range(it.rounds), k=it.rounds) for it in run.benchmarks}

    def drawn(it: Benchmark) -> list[float]:
        return [it.samples[i] for i in rounds[it.case]] if it.rounds > 1 else [it.median * chance.choice(deviations)]

    return replace(run, benchmarks=tuple(_with_samples(it, drawn(it)) for it in run.benchmarks))


def slowed(run: Run, name: str, factor: float) -> Run:
    rows = (_with_samples(it, [x * factor for x in it.samples]) if it.name == name else it for it in run.benchmarks)
    return replace(run, benchmarks=tuple(rows))


def latest_runs(history: list[Run]) -> Iterator[Trial]:
    """Each benchmark of ours, with the latest run that has it."""
    latest = {it.name: run for run in history for it in run.benchmarks if it.role == OURS}
    return ((history, run, name) for name, run in latest.items())


def verdict_on(trial: Trial, factor: float) -> str:
    history, run, name = trial
    steps = History([*history, as_another_commit(slowed(run, name, factor))]).verdicts_on(name).latest
    return next(step.judgement.verdict for step in steps if step.judgement.metric == TIME)


def _planted(trials: list[Trial]) -> dict[str, Any]:
    return {"trials": len(trials), **{f"{it:g}x": Counter(verdict_on(trial, it) for trial in trials) for it in FACTORS}}


def alarms(pairs: list[tuple[Run, Run]], relabel: bool = True) -> dict[str, Any]:
    """The regressions, of time or memory, between runs of the same code."""
    judged = [History([base, as_another_commit(head) if relabel else head]).verdicts for base, head in pairs]
    steps = [step.judgement for verdicts in judged for found in verdicts.values() for step in found.latest]
    raised = [f"{it.head.name}: {it.metric} {it.ratio.estimate:.2f}x" for it in steps if it.verdict == SLOWER]
    return {"pairs_of_runs": len(pairs), "verdicts": len(steps), "alarms": raised}


def experiment() -> dict[str, Any]:
    recorded, chance = histories(first_release_runs()), random.Random(0)
    (repeats,) = histories(read_folder(REPEATS)[0])
    first, second = (run for history in recorded for run in history if (run.commit or "").startswith(SAME_CODE))
    same = [trial for history in recorded for trial in latest_runs(history)]
    drawn = [(history, redrawn(run, chance), name) for history, run, name in same for _ in range(DRAWS)]
    again = [([base], head, name) for base, head in itertools.pairwise(repeats) for *_, name in latest_runs([head])]
    every_pair = list(itertools.permutations(repeats, 2))
    return {
        "planted": {
            "same rounds": _planted(same),
            "redrawn rounds": _planted(drawn),
            "measured again": _planted(again),
        },
        "unchanged code": {
            "one commit": alarms(every_pair, relabel=False),
            "one commit, as if two": alarms(every_pair),
            "two commits of the same code": alarms([(first, second)]),
            "two commits of the same code, reversed": alarms([(second, first)]),
            "redrawn rounds": alarms([(run, redrawn(run, chance)) for runs in recorded for run in runs * DRAWS]),
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m perf.experiment.histories", description=__doc__.partition("\n")[0])
    parser.add_argument("--output", type=Path, default=Path(__file__).with_suffix(".json"))
    output = parser.parse_args().output
    header = {"format": "attune-history-experiment", "version": 1, "time": store.now()}
    result = {**header, "commit": store.describe_commit(store.REPOSITORY, "HEAD")["commit"], **experiment()}
    output.write_text(json.dumps(result, indent=1) + "\n")
    print(output.read_text())


if __name__ == "__main__":
    main()
