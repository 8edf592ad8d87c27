"""A comparison in words: for a terminal, or as Markdown for a pull request."""

import math
import re

from .compare import Comparison
from .results import Run
from .verdicts import CONFIDENCE, FASTER, LARGE, MEMORY, NOISY, SLOWER, Judgement

_MEMORY_WORDS = {SLOWER: "more memory", FASTER: "less memory"}


def as_text(comparison: Comparison) -> str:
    lines = [f"base: {_describe(comparison.base)}", f"head: {_describe(comparison.head)}", ""]
    for titles, judgements in _tables(comparison):
        rows = [titles, *map(_cells, judgements)]
        widths = [max(len(row[column]) for row in rows) for column in range(len(titles) - 1)]
        for (verdict, *figures, name), remark in zip(rows, ["", *(j.remark for j in judgements)], strict=True):
            padded = (figure.rjust(width) for figure, width in zip(figures, widths[1:], strict=True))
            lines.append("  ".join((verdict.ljust(widths[0]), *padded, name)) + f"  ({remark})" * bool(remark))
        lines.append("")
    lines += [f"{label}: {name}" for label, name in _unmatched(comparison)]
    lines += [*(f"warning: {warning}" for warning in comparison.warnings), _legend(comparison), _conclusion(comparison)]
    return "\n".join(map(_printable, lines))


def as_markdown(comparison: Comparison) -> str:
    lines = [f"### {_conclusion(comparison)}", ""]
    lines += [f"- Base: {_code(_describe(comparison.base))}", f"- Head: {_code(_describe(comparison.head))}"]
    lines += [f"- **Warning:** {_escaped(warning)}" for warning in comparison.warnings]
    lines += [f"- **{label.capitalize()}:** {_code(name)}" for label, name in _unmatched(comparison)]
    for titles, judgements in _tables(comparison):
        lines += ["", f"| {' | '.join(titles)} |", "|:--|--:|--:|--:|--:|:--|"]
        for judgement in judgements:
            verdict, *figures, name = _cells(judgement)
            name = " ".join(map(_code, filter(None, (name, judgement.remark)))).replace("|", r"\|")
            cells = (f"**{verdict}**" if judgement.verdict == SLOWER else verdict, *figures, name)
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", _legend(comparison)])


def _tables(comparison: Comparison) -> list[tuple[tuple[str, ...], list[Judgement]]]:
    tables = (("verdict", comparison.judgements), ("peak memory", comparison.memory))
    return [((title, "head/base", "interval", "base", "head", "benchmark"), rows) for title, rows in tables if rows]


def _cells(judgement: Judgement) -> tuple[str, ...]:
    ratio, verdict, sides = judgement.ratio, judgement.verdict, (judgement.base, judgement.head)
    interval = "unknown" if math.isinf(ratio.high) else f"{_figure(ratio.low)} to {_figure(ratio.high)}"
    if judgement.metric == MEMORY:
        verdict = _MEMORY_WORDS.get(verdict, verdict)
        figures = [f"{(side.memory or 0) / 2**20:.2f} MiB" for side in sides]
    else:
        figures = [_duration(side.median) for side in sides]
    return (verdict, _figure(ratio.estimate), interval, *figures, judgement.head.name)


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


def _legend(comparison: Comparison) -> str:
    legend = f"Above 1 is worse. The intervals of time hold together with {CONFIDENCE:.0%} confidence"
    if all(judgement.ratio.paired for judgement in comparison.judgements):
        return f"{legend}."
    return f"{legend}; that of a change beyond {LARGE:.0%} holds by itself."


def _conclusion(comparison: Comparison) -> str:
    noisy = len({j.head.name for j in (*comparison.judgements, *comparison.memory) if j.verdict == NOISY})
    doubts = {
        f"{noisy} {NOISY}": noisy,
        f"{len(_unmatched(comparison))} missing from one run": _unmatched(comparison),
        "the hardware differs": comparison.base.machine != comparison.head.machine,
    }
    found = f"{comparison.count(SLOWER)} of {len(comparison.judgements)} slower by more than "
    found += f"{comparison.threshold * 100:g}%"
    if grown := sum(judgement.verdict == SLOWER for judgement in comparison.memory):
        found += f", {grown} with more memory"
    opening = "Regression" if comparison.regressed else "No regression" + " shown" * any(doubts.values())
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
