from perf.race import race

SUITE = "recurrence"


def test_op(case, device, wanted, report):
    report(case.name, race(case, device, wanted))
