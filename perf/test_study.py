from perf.race import race

SUITE = "study"


def test_holding(case, device, wanted, report):
    report(case.name, race(case, device, wanted))
