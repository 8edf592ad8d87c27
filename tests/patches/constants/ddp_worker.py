"""One rank of the two-process DDP test: python -m tests.patches.constants.ddp_worker RANK FOLDER"""

import copy
import datetime
import functools
import itertools
import json
import sys
from pathlib import Path
from unittest import mock

import peft
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from optimum import attune

from .models import NAMES, CountedWrites, NormFactorModel, build, pair_gradients, repair_constants, tokens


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
        pair_gradients(CountedWrites(build(name)), seed=rank)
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
    actual = pair_gradients(CountedWrites(Wrapper(model)), seed=rank)
    return max((a - e / 2).abs().max().item() for a, e in zip(actual, expected, strict=True))


def start_up(rank):
    torch.manual_seed(rank)
    table, scalar = Projection(), NormFactorModel(norm_factor=2.0 + rank)
    applied = all(entry.applied for model in (table, scalar) for entry in repair_constants(model))
    CountedWrites(table)
    output = CountedWrites(scalar)(tokens())[0]
    return [
        applied,
        same_on_both_ranks(table.features),
        same_on_both_ranks(output),
        scalar.attention.norm_factor.item(),
    ]


def batch_norm(rank):
    torch.manual_seed(rank)
    model = Projection(normalise=True)
    repair_constants(model)
    ddp = CountedWrites(model)
    ddp(torch.randn(8, 4)).square().mean().backward()
    before = same_on_both_ranks(model.norm.running_mean)
    ddp.eval()(torch.randn(8, 4))
    return [before, same_on_both_ranks(model.norm.running_mean)]


def written_by_one_rank(rank):
    """Each rank in turn, by a write that autograd sees and by one that it does not. Rank 0's value counts."""
    results = []
    for writer, through_data, step in itertools.product((0, 1), (False, True), (0, 4)):
        models = []
        for repair in (repair_constants, lambda model: None):
            torch.manual_seed(0)
            repair(model := Projection())
            ddp = CountedWrites(model)
            for index in range(7):
                ddp(torch.ones(8, 4)).sum().backward()
                if rank == writer and index >= step:
                    (model.features.data if through_data else model.features).add_(1)
            models.append(ddp)
        results.append(torch.equal(*(it.module.features for it in models)) and len(models[0].modules_buffers) == 1)
    return results


def scalar_written_by_one_rank(rank):
    """As on an accelerator, where a write shows only in the version counter, which the broadcast may leave alone."""
    repair_constants(model := build("norm_factor"))
    ddp = DistributedDataParallel(model)
    with mock.patch("optimum.attune.backends.devices.host_bytes", return_value=None):
        for step in range(4):
            if (rank, step) == (0, 1):
                model.attention.norm_factor.mul_(2)
            (output := ddp(tokens())[0]).sum().backward()
    return same_on_both_ranks(output.detach())


def wrapped_in_any_order(rank):
    """The largest difference from a model that is patched first and wrapped last."""

    def with_lora(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["query"], init_lora_weights=False))

    def patched(model):
        attune.patch(model)
        return model

    orders = [
        (patched, with_lora, Wrapper, CountedWrites),
        (with_lora, patched, Wrapper, CountedWrites),
        (with_lora, Wrapper, patched, CountedWrites),
        (with_lora, Wrapper, CountedWrites, patched),
        (patched, with_lora, copy.deepcopy, CountedWrites),
        (with_lora, patched, functools.partial(torch.compile, backend="eager"), CountedWrites),
    ]
    first, *others = (
        pair_gradients(functools.reduce(lambda it, step: step(it), order, build("bert")), seed=rank) for order in orders
    )
    return max((a - b).abs().max().item() for found in others for a, b in zip(found, first, strict=True))


def uneven_inputs(rank):
    repair_constants(model := Projection())
    ddp = CountedWrites(model)
    with ddp.join():
        for _ in range(2 + 2 * rank):
            ddp(torch.randn(8, 4)).sum().backward()
    return same_on_both_ranks(model.linear.weight)


def compiled(rank):
    expected, model = build("norm_factor"), build("norm_factor")
    repair_constants(expected)
    repair_constants(model)
    ours = pair_gradients(torch.compile(CountedWrites(model), backend="eager"), seed=rank)
    return all(map(torch.allclose, ours, pair_gradients(CountedWrites(expected), seed=rank)))


def main(rank, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=120))
    results = {
        scenario.__name__: scenario(rank)
        for scenario in (
            start_up,
            batch_norm,
            written_by_one_rank,
            scalar_written_by_one_rank,
            wrapped_in_any_order,
            uneven_inputs,
            compiled,
        )
    }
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
