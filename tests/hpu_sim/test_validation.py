import torch

from optimum.attune.benchmarking.matrix import PASSED, parse_matrix
from optimum.attune.benchmarking.validation.run import validate


def test_every_check_passes_as_simulated_and_nothing_is_timed():
    *_, (matrix,) = validate(torch.device("hpu", 0), print)
    run = parse_matrix(matrix)
    assert (run.simulated, len(run.cells)) == (True, 56)
    assert [cell for cell in run.cells if cell.outcome != PASSED] == []
