"""The verdict on one benchmark's time or memory, for `compare`, the gate and the dashboard alike."""

import functools
import math
import statistics
from dataclasses import dataclass

from .intervals import Level, Ratio, are_paired, ratio_of, relative_change, time_change
from .machine import Machine
from .results import OURS, Benchmark

THRESHOLD = 0.02
CONFIDENCE = 0.95
# Between separate runs, a change this large is too costly to miss: it is judged alone, not as one among many.
LARGE = 0.15
# Separate runs rarely resolve the threshold. To be called unchanged they must at least rule this out.
RESOLUTION = 0.10
# Between runs of the same code, resident memory moves with the holes in malloc's heap. That can be this many times
# the run's upper quartile, within these shares of the peak. Larger blocks are mapped afresh, which bounds the bytes.
HEAP_QUARTILES, HEAP_SHARES, HEAP_BYTES = 8, (0.25, 0.9), 64 * 2**20
RESIDENT_BYTES, COUNTED_BYTES = 2 * 2**20, 2**16  # No smaller change counts.

SLOWER, NOISY, FASTER, UNCHANGED = VERDICTS = "slower", "too noisy to judge", "faster", "unchanged"
TIME, MEMORY = METRICS = "time", "memory"
PEER_MOVED, MACHINE_MOVED = "peer", "machine"
_ROUNDING = 1e-9  # A change of exactly the threshold is not past it, however it rounds.


@dataclass(frozen=True)
class Judgement:
    """For memory, slower means more and faster less."""

    base: Benchmark
    head: Benchmark
    ratio: Ratio  # Of the benchmark's own figures, whatever else moved.
    verdict: str
    metric: str = TIME
    cause: str | None = None  # What changed, if it was not the judged code.
    moved: tuple[tuple[str, float], ...] = ()  # The references whose time changed, with their ratios.
    wander: float = 0.0  # The share by which the same code moves between these runs, where that decided the verdict.

    @property
    def remark(self) -> str:
        moves = ", ".join(f"{name} {ratio:.2f}x" for name, ratio in self.moved)
        if self.cause:
            return f"the {self.cause} changed" + f": {moves}" * bool(moves)
        if self.wander:
            return f"times move by up to {self.wander:.0%} between these runs"
        return "too few rounds" if math.isinf(self.ratio.high) else f"also changed: {moves}" * bool(moves)


@dataclass(frozen=True)
class _Rule:
    """What it takes for a change in logarithms to count."""

    threshold: float
    among: int
    paired: bool
    sigma: float = 0.0

    @property
    def _joint_confidence(self) -> float:
        """For one `among` many (Bonferroni), so that more benchmarks raise no more false alarms."""
        return 1 - (1 - CONFIDENCE) / self.among

    @functools.cached_property
    def between_runs(self) -> float:
        return self.sigma * statistics.NormalDist().inv_cdf((1 + self._joint_confidence) / 2)

    def ratio(self, change: Level) -> Ratio:
        is_large = not self.paired and abs(change.value) > math.log1p(max(LARGE, self.threshold))
        sampling = change.margin(CONFIDENCE if is_large else self._joint_confidence)
        return ratio_of(change.value, max(sampling, self.between_runs), self.paired)

    def verdict(self, change: Level) -> str:
        """A change needs size and evidence: an estimate past the threshold, and an interval that leaves out 1."""
        ratio, limit = self.ratio(change), 1 + self.threshold + _ROUNDING
        if ratio.estimate > limit and ratio.low > 1:
            return SLOWER
        if ratio.estimate < 1 / limit and ratio.high < 1:
            return FASTER
        if self.paired:
            return UNCHANGED if ratio.high <= limit else NOISY
        high = ratio_of(change.value, max(change.margin(CONFIDENCE), self.between_runs)).high
        bound = max(limit, 1 + RESOLUTION)
        return UNCHANGED if 1 / bound <= ratio.estimate <= limit and high <= bound else NOISY


def judge(
    base: Benchmark,
    head: Benchmark,
    threshold: float = THRESHOLD,
    among: int = 1,
    machine: Machine | None = None,
    sigma: float = 0.0,
) -> Judgement:
    """The verdict on time. Ours is slower if its own time rose, and rose by more than that of each reference.

    Args:
        among: How many benchmarks are judged together.
        machine: The two runs, whose references tell a change in the code from one in a peer or the machine.
        sigma: The noise from run to run in logarithms, where a history shows it.
    """
    paired, drift = are_paired(base, head), machine.drift if machine else None
    rule = _Rule(threshold, among, paired, max(sigma, drift.sigma if drift else 0.0))
    own = time_change(base, head)
    if not own.degrees:
        # With no spread of its own, a benchmark is taken to wander as far as any reference did, and further.
        margin = drift.largest + math.log1p(max(LARGE, threshold)) if drift else math.inf
        ratio = ratio_of(own.value, max(margin, 3 * sigma), paired)
        return Judgement(base, head, ratio, SLOWER if ratio.low > 1 else FASTER if ratio.high < 1 else NOISY)

    references = machine.references_of(head) if machine else []
    changes = {pair[1].rival: time_change(*pair) for pair in references}
    relative = {pair[1].rival: relative_change((base, head), pair) for pair in references}
    if not references and drift and head.role == OURS:
        changes["all references"] = Level(drift.median, 0.0, own.degrees)
        relative["all references"] = own._replace(value=own.value - drift.median)
    # A reference that moved by less than the threshold can still explain most of a change that is just past it.
    shifted = {name: _Rule(0.0, 1, paired).verdict(change) for name, change in changes.items()}
    is_past = {name: abs(change.value) > math.log1p(threshold) for name, change in changes.items()}
    moved = {name: way for name, way in shifted.items() if way in (SLOWER, FASTER) and is_past[name]}

    # Where a reference's rounds wander with ours, the noise is the machine's, and our time over its own has none of it.
    steadiest = min(relative, key=lambda name: relative[name].variance, default=None)
    checks = []
    if steadiest is not None and relative[steadiest].variance < own.variance / 2:
        checks.append(relative[steadiest])
        own = relative[steadiest]._replace(value=own.value)
    verdict, cause = rule.verdict(own), None
    against = [rule.verdict(change) for change in relative.values() if moved or verdict != UNCHANGED]

    if verdict in (SLOWER, FASTER):
        checks += [relative[name] for name, way in shifted.items() if way == verdict]
        if any(rule.verdict(change) != verdict for change in checks):
            verdict, cause = UNCHANGED if set(against) == {UNCHANGED} else NOISY, MACHINE_MOVED
    elif moved and verdict == UNCHANGED:
        whole_run_moved = drift is not None and abs(drift.median) > math.log1p(threshold)
        cause = MACHINE_MOVED if whole_run_moved else PEER_MOVED
        # A faster machine hides slower code. Only the rest of the run can show that it was the peer alone.
        if set(moved.values()) == {FASTER} and len(moved) == len(changes) and UNCHANGED not in against:
            verdict = verdict if drift and not whole_run_moved else NOISY
    ratios = tuple((name, math.exp(changes[name].value)) for name in moved)
    wander = math.expm1(rule.between_runs) if verdict == NOISY and rule.between_runs > own.margin(CONFIDENCE) else 0.0
    return Judgement(base, head, rule.ratio(own), verdict, TIME, cause, ratios, wander)


def judge_memory(base: Benchmark, head: Benchmark, machine: Machine, threshold: float = THRESHOLD) -> Judgement | None:
    """None unless both peaks were measured."""
    before, after = base.memory, head.memory
    if before is None or after is None:
        return None
    smaller = min(before, after)
    if machine.counts_memory:
        noise, least = 0.0, max(threshold * smaller, COUNTED_BYTES)
    else:
        share = min(max(HEAP_QUARTILES * machine.memory_scatter, HEAP_SHARES[0]), HEAP_SHARES[1])
        noise = min(share * smaller, HEAP_BYTES)
        least = max(max(threshold, RESOLUTION) * smaller, RESIDENT_BYTES)
    if abs(after - before) > max(noise, least):
        verdict = SLOWER if after > before else FASTER
    else:
        verdict = NOISY if after - before > least else UNCHANGED
    ratio = Ratio(after / before, max(after - noise, 0) / before, (after + noise) / before, are_paired(base, head))
    return Judgement(base, head, ratio, verdict, MEMORY)
