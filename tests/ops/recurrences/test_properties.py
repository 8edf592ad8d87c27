"""Seeded random calls, for the combinations that no table lists."""

import random
from dataclasses import replace

from tests.ops.recurrences.cases import GATES, LAYOUTS, PADDINGS, Case, each_operation, on_quick_targets
from tests.ops.recurrences.oracle import check, in_pieces


def random_case(operation, draw, any_kernel):
    """Without `any_kernel`, nothing is drawn that would be a new compilation."""

    def length():
        return draw.choice([1, draw.randint(2, 16), draw.randint(17, 70), draw.randint(60, 150)])

    case = Case(operation, draw.randint(1, 3), length(), gates=draw.choice(list(GATES)))
    case = replace(case, large_keys=draw.random() < 0.2, layout=draw.choice(list(LAYOUTS)))
    if draw.random() < 0.3:
        case = replace(case, batch=1, packed=(*(draw.choice([0, length() // 2]) for _ in range(3)), length()))
    if operation == "wkv4" and draw.random() < 0.4:
        case = replace(case, padding=tuple(draw.choices(list(PADDINGS), k=case.batch)))
    if operation != "wkv4":
        case = replace(case, scale=draw.choice([None, draw.uniform(-0.5, 0.5)]))
    if not any_kernel:
        return case
    sizes = {name: draw.choice([2, 7, 16, 20]) for name in ("key_dim", "value_dim", "slots")}
    sizes |= {"channels": draw.randint(8, 70), "heads": draw.randint(1, 3), "group": draw.randint(1, 3)}
    options = {"state": draw.random() < 0.6, "final": draw.random() < 0.6, "loss": draw.choice([None, None, None, ()])}
    return replace(case, **sizes, **options)


@on_quick_targets
@each_operation
def test_random_calls_whole_or_in_pieces(target, operation):
    for seed in range(24):
        draw = random.Random(seed)
        case = random_case(operation, draw, any_kernel=target.backend != "triton")
        cuts = [] if case.packed else sorted(draw.randint(0, case.length) for _ in range(draw.randint(0, 2)))
        try:
            check(target, case, seed=seed, **{"through": in_pieces(cuts)} if cuts else {})
        except (AssertionError, RuntimeError) as error:
            raise AssertionError(f"seed {seed}, cut at {cuts}: {case}") from error


@on_quick_targets
@each_operation
def test_two_calls_joined_by_the_state_equal_one(target, operation):
    for cut in (1, 5, 64, 69):
        check(target, Case(operation, batch=1, gates="2% at -inf"), through=in_pieces([cut]))
