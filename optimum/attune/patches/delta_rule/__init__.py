"""Runs each layer that gives the numbers of a gated delta layer, such as Qwen3.5's, on `ops.gated_delta_rule`."""

from ..patcher import REPLACED, Patcher
from .forward import PLAN, delta_forward
from .recognition import is_candidate, plan_or_reason


def switch_delta_rule(patcher: Patcher) -> None:
    for layer in filter(is_candidate, patcher.modules.values()):
        plan = plan_or_reason(layer) if patcher.can_wrap(layer) else REPLACED
        if not isinstance(plan, str):
            patcher.wrap(layer, delta_forward)
            patcher.state(layer).settings[PLAN] = tuple(plan)
        is_on = not isinstance(plan, str)
        patcher.report("delta", layer, is_on, patcher.runs_on(layer) if is_on else str(plan))
