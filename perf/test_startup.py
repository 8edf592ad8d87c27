from concurrent.futures import ThreadPoolExecutor

import pytest

from optimum.attune.benchmarking.results import OURS, Benchmark
from perf.cases import cases_for
from perf.first_call import SPARE_CORES, cold_seconds
from perf.race import Outcome

FIRST_CALLS = {
    "attention": "attention padded",
    "wkv4": "recurrence wkv4",
    "wkv6": "recurrence wkv6",
    "gsa": "recurrence gsa",
    "gated_delta_rule": "recurrence gated_delta_rule",
    "generate": "model generate",
}


@pytest.fixture(scope="module")
def started(request, device, wanted):
    """The selected operations' first calls, side by side where there are cores to spare."""
    selected = [item.callspec.params["operation"] for item in request.session.items if "started" in item.fixturenames]
    gated = [case for case in cases_for(device).values() if case.gated]
    found = {}
    with ThreadPoolExecutor(max(1, SPARE_CORES // 4)) as pool:
        for operation in selected:
            case = next(case for case in gated if case.name.startswith(FIRST_CALLS[operation]))
            calls = {rival: pool.submit(cold_seconds, device, case.name, rival) for rival in filter(wanted, case.gated)}
            found[operation] = case, calls
    return found


@pytest.mark.parametrize("operation", FIRST_CALLS)
def test_first_call_with_empty_caches(operation, started, report):
    case, calls = started[operation]
    title = f"first call, empty kernel cache: {case.name}"
    outcome = Outcome()
    for rival, call in calls.items():
        if error := call.exception():
            outcome.failed[rival] = str(error)
        else:
            row = Benchmark.from_samples([call.result()], name=f"{title}: {rival}", case=title, rival=rival, role=OURS)
            outcome.benchmarks.append(row)
    report(title, outcome)
