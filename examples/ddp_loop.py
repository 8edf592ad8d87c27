"""A plain training loop with checkpoints. Under torchrun it uses DistributedDataParallel."""

import itertools
import os
import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from inputs import Row
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, DistributedSampler

RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
CHECKPOINT, CHECKPOINT_VERSION = "training.pt", 1


def loop_parser(output_dir: str, learning_rate: float) -> ArgumentParser:
    """The flags have the names that Trainer gives them."""
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("--output_dir", type=Path, default=output_dir, help="for the result and the checkpoints")
    parser.add_argument("--learning_rate", type=float, default=learning_rate, help="AdamW's")
    parser.add_argument("--per_device_train_batch_size", type=positive, default=4, help="rows a step in each process")
    parser.add_argument("--max_length", type=positive, default=512, help="longer texts are cut to this many tokens")
    parser.add_argument("--max_steps", type=positive, default=12, help="those before a checkpoint included")
    parser.add_argument("--save_steps", type=positive, default=500, help="between checkpoints; the last is saved too")
    parser.add_argument("--resume_from_checkpoint", type=Path, help="a folder such as OUTPUT_DIR/checkpoint-12")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


@contextmanager
def process_device() -> Iterator[torch.device]:
    """Joins torchrun's process group, if there is one."""
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        # NCCL needs a GPU for each process.
        dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    yield device
    if dist.is_initialized():
        dist.destroy_process_group()


def train(
    model: nn.Module, loss_of: Callable[[nn.Module, list[Row]], Tensor], rows: list[Row], args: Namespace
) -> None:
    """`loss_of` gives a mean over its rows, so that DDP's mean over the processes is that of the whole batch."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.AdamW(weights.values(), lr=args.learning_rate, weight_decay=0.0)
    done = resume(args.resume_from_checkpoint, weights, optimizer) if args.resume_from_checkpoint else 0
    model.train()
    if dist.is_initialized():
        model = DistributedDataParallel(model)

    remaining = itertools.islice(batches(rows, args.per_device_train_batch_size), done, args.max_steps)
    for step, batch in enumerate(remaining, done + 1):
        torch.manual_seed(step * WORLD_SIZE + RANK)  # A resumed run draws the same dropout.
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if RANK == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
            if step % args.save_steps == 0 or step == args.max_steps:
                save(args.output_dir / f"checkpoint-{step}", step, weights, optimizer)


def batches(rows: list[Row], size: int) -> Iterator[list[Row]]:
    """This process's share, without end."""
    sampler = DistributedSampler(rows, WORLD_SIZE, RANK)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        for indices in BatchSampler(sampler, size, drop_last=False):
            yield [rows[index] for index in indices]


def save(folder: Path, step: int, weights: dict[str, Tensor], optimizer: torch.optim.Optimizer) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    saved = {"version": CHECKPOINT_VERSION, "step": step, "weights": weights, "optimizer": optimizer.state_dict()}
    torch.save(saved, folder / "unfinished")
    (folder / "unfinished").replace(folder / CHECKPOINT)


def resume(folder: Path, weights: dict[str, Tensor], optimizer: torch.optim.Optimizer) -> int:
    """Returns the number of steps done."""
    try:
        saved = torch.load(folder / CHECKPOINT, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file raises errors of many kinds.
        sys.exit(f"{folder}: cannot read {CHECKPOINT} ({type(error).__name__})")
    if not isinstance(saved, dict) or saved.get("version") != CHECKPOINT_VERSION:
        sys.exit(f"{folder}: not a checkpoint of version {CHECKPOINT_VERSION}")
    if {name: it.shape for name, it in saved["weights"].items()} != {name: it.shape for name, it in weights.items()}:
        sys.exit(f"{folder}: the checkpoint of another model")
    with torch.no_grad():
        for name, weight in weights.items():
            weight.copy_(saved["weights"][name])
    optimizer.load_state_dict(saved["optimizer"])
    return saved["step"]
