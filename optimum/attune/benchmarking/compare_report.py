"""A comparison in words: for a terminal, or as Markdown for a pull request."""

import math
import re

from .compare import CONFIDENCE, NOISY, SLOWER, Comparison, Judgement
from .results import Run

_COLUMNS = ("verdict", "head/base", "interval", "base", "head", "benchmark")


def as_text(comparison: Comparison) -> str:
    rows = [_COLUMNS, *map(_cells, comparison.judgements)]
    widths = [max(len(row[column]) for row in rows) for column in range(len(_COLUMNS) - 1)]
    lines = [f"base: {_describe(comparison.base)}", f"head: {_describe(comparison.head)}", ""]
    for verdict, *figures, name in rows:
        padded = (figure.rjust(width) for figure, width in zip(figures, widths[1:], strict=True))
        lines.append("  ".join((verdict.ljust(widths[0]), *padded, name)))
    lines += ["", *(f"{label}: {name}" for label, name in _unmatched(comparison))]
    lines += [*(f"warning: {warning}" for warning in comparison.warnings), _legend(), _conclusion(comparison)]
    return "\n".join(map(_printable, lines))


def as_markdown(comparison: Comparison) -> str:
    lines = [f"### {_conclusion(comparison)}", ""]
    lines += [f"- Base: {_code(_describe(comparison.base))}", f"- Head: {_code(_describe(comparison.head))}"]
    lines += [f"- **Warning:** {_escaped(warning)}" for warning in comparison.warnings]
    lines += [f"- **{label.capitalize()}:** {_code(name)}" for label, name in _unmatched(comparison)]
    lines += ["", f"| {' | '.join(_COLUMNS)} |", "|:--|--:|--:|--:|--:|:--|"]
    for verdict, *figures, name in map(_cells, comparison.judgements):
        cells = (f"**{verdict}**" if verdict == SLOWER else verdict, *figures, _code(name).replace("|", r"\|"))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", _legend()])


def _cells(judgement: Judgement) -> tuple[str, ...]:
    ratio = judgement.ratio
    interval = "unknown" if math.isinf(ratio.high) else f"{_figure(ratio.low)} to {_figure(ratio.high)}"
    times = (_duration(judgement.base.median), _duration(judgement.head.median))
    return (judgement.verdict, _figure(ratio.estimate), interval, *times, judgement.head.name)


def _figure(ratio: float) -> str:
    return f"{ratio:.3f}" if ratio < 1000 else f"{ratio:.2g}"


def _duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= size:
            return f"{seconds / size:.2f} {unit}"
    return f"{seconds / 1e-9:.2f} ns"


def _describe(run: Run) -> str:
    return f"{(run.commit or 'unknown commit')[:14]}{' with changes' * run.dirty} on {run.machine}"


def _unmatched(comparison: Comparison) -> list[tuple[str, str]]:
    missing = [("missing from head", name) for name in comparison.missing]
    return missing + [("missing from base", name) for name in comparison.new]


def _legend() -> str:
    return f"Ratios are of time: above 1 is slower. The intervals hold together with {CONFIDENCE:.0%} confidence."


def _conclusion(comparison: Comparison) -> str:
    slower, total = comparison.count(SLOWER), len(comparison.judgements)
    doubts = {
        f"{comparison.count(NOISY)} {NOISY}": comparison.count(NOISY),
        f"{len(_unmatched(comparison))} missing from one run": _unmatched(comparison),
        "the hardware differs": comparison.base.machine != comparison.head.machine,
    }
    found = f"{slower} of {total} slower by more than {comparison.threshold * 100:g}%"
    opening = "Regression" if slower else "No regression shown" if any(doubts.values()) else "No regression"
    return "; ".join([f"{opening}: {found}", *(doubt for doubt, present in doubts.items() if present)]) + "."


def _printable(text: str) -> str:
    """Line breaks and terminal escapes in a name are shown, not obeyed."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _code(text: str) -> str:
    """A code span, in which no markup, link or mention is live."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {_printable(text)} {fence}"


def _escaped(sentence: str) -> str:
    """Prose in which every word that is more than plain letters and digits is a code span."""
    plain = re.compile(r"[^\W_]+(?:[.-]\d+)*[.,:;]?")
    return " ".join(word if plain.fullmatch(word) else _code(word) for word in sentence.split())
