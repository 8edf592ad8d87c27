"""Judges one run against another."""

from dataclasses import dataclass

from .intervals import MIN_ROUNDS, Ratio, time_ratio
from .results import Benchmark, ResultsError, Run

THRESHOLD = 0.02
CONFIDENCE = 0.95

SLOWER, NOISY, FASTER, WITHIN = "slower", "too noisy to judge", "faster", "within threshold"
VERDICTS = (SLOWER, NOISY, FASTER, WITHIN)


@dataclass(frozen=True)
class Judgement:
    base: Benchmark
    head: Benchmark
    ratio: Ratio
    verdict: str


@dataclass(frozen=True)
class Comparison:
    base: Run
    head: Run
    threshold: float
    judgements: list[Judgement]  # The worst first.
    missing: list[str]  # In base only.
    new: list[str]  # In head only.
    warnings: list[str]

    def count(self, verdict: str) -> int:
        return sum(judgement.verdict == verdict for judgement in self.judgements)


def judge(base: Benchmark, head: Benchmark, threshold: float = THRESHOLD, among: int = 1) -> Judgement:
    """A regression needs size and evidence: an estimate past the threshold, and an interval wholly above 1.

    The interval is widened for being one `among` many (Bonferroni), so that more benchmarks raise no more false alarms.
    """
    ratio = time_ratio(base, head, 1 - (1 - CONFIDENCE) / among)
    limit = 1 + threshold + 1e-9  # A change of exactly the threshold is not past it, however it rounds.
    if ratio.estimate > limit and ratio.low > 1:
        verdict = SLOWER
    elif ratio.estimate < 1 / limit and ratio.high < 1:
        verdict = FASTER
    else:
        verdict = WITHIN if ratio.high <= limit else NOISY
    return Judgement(base, head, ratio, verdict)


def compare_runs(base: Run, head: Run, threshold: float = THRESHOLD) -> Comparison:
    before, after = ({benchmark.name: benchmark for benchmark in run.benchmarks} for run in (base, head))
    shared = [name for name in before if name in after]
    if not shared:
        examples = f": base has {next(iter(before))!r}, head has {next(iter(after))!r}" if before and after else ""
        raise ResultsError(f"the two runs have no benchmark in common{examples}")
    judgements = [judge(before[name], after[name], threshold, len(shared)) for name in shared]
    judgements.sort(key=lambda judgement: (VERDICTS.index(judgement.verdict), -judgement.ratio.estimate))
    missing, new = [name for name in before if name not in after], [name for name in after if name not in before]
    return Comparison(base, head, threshold, judgements, missing, new, _warnings(base, head, judgements))


def _warnings(base: Run, head: Run, judgements: list[Judgement]) -> list[str]:
    warnings = []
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
    if not all(judgement.ratio.paired for judgement in judgements):
        warnings.append(
            "The runs were not interleaved. The intervals allow for the drift seen within each run, "
            "but a machine that changed speed between them looks like a change in the code."
        )
    if brief := sum(min(j.base.rounds, j.head.rounds) < MIN_ROUNDS for j in judgements):
        warnings.append(f"{brief} of the benchmarks cannot be judged: it takes {MIN_ROUNDS} rounds and their spread.")
    if not all(j.base.samples and j.head.samples for j in judgements):
        warnings.append("Some results hold a summary only, which widens the intervals; save with --benchmark-json.")
    return warnings
