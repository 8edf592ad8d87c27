from concurrent.futures import ThreadPoolExecutor

from optimum.attune.benchmarking.results import OURS, Benchmark
from perf.cases import cases_for
from perf.first_call import SPARE_CORES, cold_seconds
from perf.race import Outcome


def test_first_call_with_empty_caches(device, wanted, report):
    case = next(case for case in cases_for(device).values() if case.title.startswith("padded") and case.gated)
    title = f"first call, empty kernel cache: {case.name}"
    with ThreadPoolExecutor(max(1, SPARE_CORES // 4)) as pool:
        calls = {rival: pool.submit(cold_seconds, device, case.name, rival) for rival in case.gated if wanted(rival)}
    outcome = Outcome()
    for rival, call in calls.items():
        if error := call.exception():
            outcome.failed[rival] = str(error)
        else:
            row = Benchmark.from_samples([call.result()], name=f"{title}: {rival}", case=title, rival=rival, role=OURS)
            outcome.benchmarks.append(row)
    report(title, outcome)
