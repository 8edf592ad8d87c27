import types

import pytest

from optimum.attune.runtime import graphs

from . import simulated


@pytest.fixture(autouse=True)
def counts(device, monkeypatch):
    """Counts captures and replays. The graphs are real on CUDA, and simulated elsewhere."""
    record = graphs._record
    if device.type != "cuda":
        record = simulated.record
        monkeypatch.setattr(graphs, "some_device_may_replay", lambda: True)
        monkeypatch.setattr(graphs, "can_replay", lambda device: True)
    counted = types.SimpleNamespace(captures=0, replays=0)

    def counting_record(step, device):
        counted.captures += 1
        replay = record(step, device)

        def counting_replay():
            counted.replays += 1
            replay()

        return counting_replay

    monkeypatch.setattr(graphs, "_record", counting_record)
    return counted
