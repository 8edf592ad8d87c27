"""One rank of the two-process DDP test: python -m tests.patches.constants.ddp_worker RANK FOLDER"""

import datetime
import json
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from optimum import attune
from optimum.attune.patches.constants import repair_constants

from .models import NAMES, NormFactorModel, build, pair_gradients, tokens


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids):
        return self.inner(input_ids)


class Projection(nn.Module):
    def __init__(self, normalise=False):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4) if normalise else nn.Identity()
        self.register_buffer("features", torch.randn(4, 4))

    def forward(self, x):
        return self.norm(self.linear(x) @ self.features)


def same_on_both_ranks(tensor):
    both = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(both, tensor.detach())
    return torch.equal(*both)


def stock_error(name, rank):
    try:
        pair_gradients(DistributedDataParallel(build(name)), seed=rank)
    except RuntimeError as error:
        return str(error)
    return None


def error_against_manual_all_reduce(name, rank, repair):
    by_hand, model = build(name), build(name)
    if repair is attune.patch:
        repair(by_hand)
    expected = pair_gradients(by_hand, seed=rank)
    for gradient in expected:
        dist.all_reduce(gradient)
    repair(model)
    actual = pair_gradients(DistributedDataParallel(Wrapper(model)), seed=rank)
    return max((a - e / 2).abs().max().item() for a, e in zip(actual, expected, strict=True))


def start_up(rank):
    torch.manual_seed(rank)
    table, scalar = Projection(), NormFactorModel(norm_factor=2.0 + rank)
    applied = all(entry.applied for model in (table, scalar) for entry in repair_constants(model))
    DistributedDataParallel(table)
    output = DistributedDataParallel(scalar)(tokens())[0]
    return [applied, same_on_both_ranks(table.features), same_on_both_ranks(output), scalar.attention.norm_factor]


def batch_norm(rank):
    torch.manual_seed(rank)
    model = Projection(normalise=True)
    repair_constants(model)
    ddp = DistributedDataParallel(model)
    ddp(torch.randn(8, 4)).square().mean().backward()
    before = same_on_both_ranks(model.norm.running_mean)
    ddp.eval()(torch.randn(8, 4))
    return [before, same_on_both_ranks(model.norm.running_mean)]


def written_from_outside(rank):
    model = Projection()
    applied = repair_constants(model)[0].applied
    ddp = DistributedDataParallel(model)
    ddp(torch.randn(8, 4)).sum().backward()
    model.features.add_(rank)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ddp(torch.randn(8, 4)).sum().backward()
    warned = any("Projection.features" in str(warning.message) for warning in caught)
    return [applied, warned, same_on_both_ranks(model.features), repair_constants(model)[0].applied]


def compiled(rank):
    expected, model = build("norm_factor"), build("norm_factor")
    repair_constants(expected)
    repair_constants(model)
    ours = pair_gradients(torch.compile(DistributedDataParallel(model), backend="eager"), seed=rank)
    return all(map(torch.allclose, ours, pair_gradients(DistributedDataParallel(expected), seed=rank)))


def main(rank, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=120))
    results = {scenario.__name__: scenario(rank) for scenario in (start_up, batch_norm, written_from_outside, compiled)}
    for name in NAMES:
        results[name] = {
            "repaired": error_against_manual_all_reduce(name, rank, repair_constants),
            "patched": error_against_manual_all_reduce(name, rank, attune.patch),
            "stock": stock_error(name, rank),
        }
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
