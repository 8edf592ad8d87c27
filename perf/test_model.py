from perf.race import race

SUITE = "model"


def test_llama(case, device, wanted, report):
    report(case.name, race(case, device, wanted))
