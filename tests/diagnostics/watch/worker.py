"""Two CPU ranks over gloo. They are forked from one process, so that torch is imported once."""

import datetime
import json
import multiprocessing
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from optimum import attune
from optimum.attune.diagnostics.watch import NanWatch

from .models import Net, batch, copy_of, llama, origin, sgd, tokens, train


def replicated():
    return DistributedDataParallel(Net(dropout=0.2), gradient_as_bucket_view=True)


def sharded(model=None):
    model = model or Net(dropout=0.2)
    mesh = dist.init_device_mesh("cpu", (2,))
    for part in (model.first, model.last) if isinstance(model, Net) else model.model.layers:
        fully_shard(part, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def shards(model):
    return [getattr(parameter, "_local_tensor", parameter) for parameter in model.parameters()]


def outcome(model, folder, backward):
    """One sound step, one with a fault, and one more that shows the ranks to be in step."""
    optimizer, result = sgd(model), None
    with NanWatch(model, optimizer, folder):
        for bad in (False, True, False):
            before = copy_of(shards(model))
            backward(bad)
            try:
                optimizer.step()
            except attune.NonFiniteGradientError as error:
                intact = all(map(torch.equal, shards(model), before))
                result = {"message": str(error), "origin": origin(error.finding), "path": str(error.path)}
                result |= {"step": error.step, "intact": intact}
            optimizer.zero_grad()
    return result


def fault_on_rank_one(model, folder, rank, fault):
    def backward(bad):
        for inputs in (batch(**fault) if bad and rank == 1 else batch(), batch()):
            model(**inputs).mean().backward()

    return outcome(model, folder, backward)


def sharded_pair(folder, rank):
    model = llama()
    attune.patch(model)
    sharded(model)

    def backward(bad):
        (model(tokens()).logits - model(tokens(bad and rank == 1)).logits).sigmoid().mean().backward()

    return outcome(model, folder, backward)


def one_bad_shard(folder, rank):
    model = sharded()

    def backward(bad):
        model(**batch()).mean().backward()
        if bad and rank == 1:
            model.first.bias.grad.to_local()[0] = torch.nan

    return outcome(model, folder, backward)


def with_scaler(model, folder, rank):
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    try:
        with NanWatch(model, optimizer, folder, scaler=scaler):
            for step in range(1, 12):
                with torch.autocast("cpu", torch.float16):
                    output = model(**batch(100.0 if (step, rank) == (10, 1) else 0.0))
                scaler.scale(output.float().mean()).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    except attune.NonFiniteGradientError as error:
        return [error.step, origin(error.finding), scaler.get_scale()]


def bad_folder_on_rank_one(folder, rank):
    model = replicated()
    try:
        with NanWatch(model, sgd(model), Path(__file__, "folder") if rank == 1 else folder):
            train(model, sgd(model), [batch()])
    except OSError as error:
        return str(error)


def main(rank, folder):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2, timeout=timeout)
    torch.manual_seed(0)
    results = {}
    for name, build in (("ddp", replicated), ("fsdp", sharded)):
        for side, fault in (("forward", {"strength": 100.0}), ("backward", {"keep": 0.0})):
            results[f"{name} {side}"] = fault_on_rank_one(build(), folder / f"{name} {side}", rank, fault)
        results[f"{name} scaler"] = with_scaler(build(), folder, rank)
    results["fsdp pair"] = sharded_pair(folder / "fsdp pair", rank)
    results["shard"] = one_bad_shard(folder, rank)
    results["folder"] = bad_folder_on_rank_one(folder, rank)
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()


if __name__ == "__main__":
    attune.patch(llama())  # And whatever this imports.
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=main, args=(rank, Path(sys.argv[1]))) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
