"""Runs an example as a script in this process, and records what it did."""

import gc
import os
import runpy
import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import huggingface_hub
import torch
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from optimum import attune
from optimum.attune.patches.attention import forward as attention
from optimum.attune.patches.layers import norm as layers
from optimum.attune.patches.loss import forward as loss
from optimum.attune.patches.padding import forward as padding
from tests.patches.spies import on_passes

EXAMPLES = Path(__file__).parents[2] / "examples"
STEPS, SAVED_STEP, BATCH = 4, 2, 4
_SPIED = {
    "attention": (attention, "_attend"),
    "packed_attention": (attention, "attention"),
    "skip_padding": (padding, "run_packed"),
    "prefixes": (attention, "_attend_whole_sequences"),
    "fuse_layers": (layers, "rms_norm"),
    "fuse_loss": (loss, "linear_cross_entropy"),
    "wkv4": (attune.ops, "wkv4"),
    "wkv6": (attune.ops, "wkv6"),
    "ddp": (DistributedDataParallel, "forward"),
}


def run(script, model, output, *flags, stock=False, batch=BATCH):
    """Returns each step's gradient, and how often each part of the patch, DDP and FSDP2 ran."""
    argv = [EXAMPLES / f"{script}.py", "--model", model, "--output_dir", output, "--learning_rate", 1e-3]
    argv += ["--max_steps", STEPS, "--save_steps", SAVED_STEP, "--per_device_train_batch_size", batch]
    if script.startswith(("trl", "trainer")):
        argv += ["--bf16", False, "--max_grad_norm", 0, "--disable_tqdm", True]  # Clipping would hide a wrong scale.
    # Outside a trainer, a model this small would keep its padding.
    patch = attune.patch if script.startswith(("trl", "trainer")) else partial(attune.patch, skip_padding=True)
    gradients, calls = [], Counter()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(attune, "patch", _leave_stock if stock else patch))
        if stock and script == "rwkv_state":  # It overwrites what autograd saved.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved))
        for part, (owner, name) in _SPIED.items():
            stack.enter_context(mock.patch.object(owner, name, _counted(getattr(owner, name), part, calls)))
        stack.enter_context(on_passes(partial(_count_passes, calls)))
        stack.enter_context(register_optimizer_step_pre_hook(partial(_record_gradient, gradients, calls)))
        run_script(*argv, *flags)
    return {"gradients": gradients, "calls": dict(calls), "output": str(output)}


def run_script(*argv):
    with (
        mock.patch.object(sys, "argv", list(map(str, argv))),
        mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]),
        mock.patch.dict(os.environ),
        mock.patch.object(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True),
    ):
        gc.freeze()  # Trainer collects garbage, which takes longer than these runs if it looks at everything.
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        finally:
            if state := sys.modules.get("accelerate.state"):  # The first Trainer fixes it for the process.
                state.AcceleratorState._reset_state(reset_partial_state=True)
                state.GradientState._reset_state()


def _count_passes(calls, module, q, mask, options):
    calls.update(["attention", *["prefixes"] * (mask.shared is not None)])


def _counted(function, part, calls):
    def call(*args, **kwargs):
        if part != "packed_attention" or kwargs["cu_seqlens"] is not None:
            calls[part] += 1
        return function(*args, **kwargs)

    return call


def _leave_stock(model, **switches):
    """Stock RWKV-4 needs a state for each row, and writes to it."""

    def copy_state(model, args, kwargs):
        if "state" in kwargs:
            kwargs["state"] = [part.repeat(len(args[0]), 1, 1) for part in kwargs["state"]]

    if isinstance(model, torch.nn.Module) and model.config.model_type == "rwkv":
        model.register_forward_pre_hook(copy_state, with_kwargs=True)


def _record_gradient(gradients, calls, optimizer, *_):
    parts = [weight.grad for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
    whole = torch.cat([(part.full_tensor() if isinstance(part, DTensor) else part).flatten() for part in parts]).cpu()
    if whole.any():  # To load a sharded optimizer, torch first steps it on zeros.
        gradients.append(whole)
        calls.update(["fsdp2"] * all(isinstance(part, DTensor) for part in parts))
