"""Judges one run against another."""

from dataclasses import dataclass

from .intervals import MIN_ROUNDS
from .machine import Cases, Machine
from .results import ResultsError, Run
from .verdicts import SLOWER, THRESHOLD, VERDICTS, Judgement, judge, judge_memory


@dataclass(frozen=True)
class Comparison:
    base: Run
    head: Run
    threshold: float
    judgements: list[Judgement]  # Of time, the worst first. References are not judged.
    memory: list[Judgement]  # Likewise, where both runs measured it.
    missing: list[str]  # In base only.
    new: list[str]  # In head only.
    warnings: list[str]

    def count(self, verdict: str) -> int:
        return sum(judgement.verdict == verdict for judgement in self.judgements)

    @property
    def regressed(self) -> bool:
        return any(judgement.verdict == SLOWER for judgement in (*self.judgements, *self.memory))


def compare_runs(base: Run, head: Run, threshold: float = THRESHOLD) -> Comparison:
    machine = Machine(Cases(base), Cases(head))
    before, after = machine.base.by_name, machine.head.by_name
    shared = [(before[name], after[name]) for name in before if name in after]
    if not shared:
        examples = f": base has {next(iter(before))!r}, head has {next(iter(after))!r}" if before and after else ""
        raise ResultsError(f"the two runs have no benchmark in common{examples}")
    pairs = [pair for pair in shared if not machine.head.is_reference(pair[1])]
    if not pairs:
        raise ResultsError("the two runs have only peers in common, which are not judged")
    times = _worst_first([judge(*pair, threshold, len(pairs), machine) for pair in pairs])
    memory = _worst_first([found for pair in pairs if (found := judge_memory(*pair, machine, threshold))])
    missing, new = [name for name in before if name not in after], [name for name in after if name not in before]
    return Comparison(base, head, threshold, times, memory, missing, new, _warnings(machine, times))


def _worst_first(judgements: list[Judgement]) -> list[Judgement]:
    return sorted(judgements, key=lambda judgement: (VERDICTS.index(judgement.verdict), -judgement.ratio.estimate))


def _warnings(machine: Machine, judgements: list[Judgement]) -> list[str]:
    base, head, warnings = machine.base.run, machine.head.run, []
    if base.machine != head.machine:
        warnings.append(
            f"The runs are from different hardware, so the ratios compare machines as well as code: "
            f"base ran on {base.machine}; head on {head.machine}."
        )
    elif base.hardware is None:
        warnings.append("Neither run names its hardware, which may differ.")
    changed = [
        f"{name} {version} to {head.versions[name]}"
        for name, version in base.versions.items()
        if head.versions.get(name, version) != version
    ]
    if changed:
        warnings.append(f"Versions differ: {', '.join(changed)}.")
    if not all(j.ratio.paired or machine.references_of(j.head) or machine.drift for j in judgements):
        warnings.append(
            "The runs were not interleaved, and hold no peer. The intervals allow for the drift seen within each run, "
            "but a machine that changed speed between them looks like a change in the code."
        )
    if brief := sum(min(j.base.rounds, j.head.rounds) < MIN_ROUNDS for j in judgements):
        warnings.append(f"{brief} of the benchmarks have under {MIN_ROUNDS} rounds, and so no spread to judge by.")
    if not all(j.base.samples and j.head.samples for j in judgements):
        warnings.append("Some results hold a summary only, which widens the intervals; save with --benchmark-json.")
    return warnings
