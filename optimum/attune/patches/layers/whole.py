"""Lays out the steps of a whole layer's chain. No other code sees their results, so each has its quickest shape."""

from collections.abc import Callable, Sequence

from ...ops._chain import Step


def token_major(steps: Sequence[Step]) -> list[Step]:
    """Heads stay `[B, T, H, D]`, as projections write them and attention's kernels read them."""
    swapped = {it.outputs[0]: it.inputs[0] for it in steps if it.kind == "swap"}
    kept = (_reading(it, swapped) for it in steps if it.kind != "swap")
    return [it._replace(options=(it.options[0], 1)) if it.kind == "rotary" else it for it in kept]


def on_rows(
    steps: Sequence[Step], x: int, outputs: Sequence[int], new_register: Callable[[], int]
) -> tuple[list[Step], tuple[int, ...]]:
    """For steps whose one activation is `x`: the same on `[B * T, C]`, as products take it, and their new outputs."""
    found = [Step("rows", (x,), (rows := new_register(),), ())]
    for step in (_reading(it, {x: rows}) for it in steps):
        if step.kind == "heads":
            step = step._replace(kind="batch", inputs=(*step.inputs, x))
        found.append(step._replace(kind="rows") if step.kind == "merge" else step)
    last = [Step("batch", (it, x), (new_register(),), ()) for it in outputs]
    return found + last, tuple(it.outputs[0] for it in last)


def _reading(step: Step, instead: dict[int, int]) -> Step:
    return step._replace(inputs=tuple(instead.get(it, it) for it in step.inputs))
