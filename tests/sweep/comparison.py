"""Holds one patched model against stock. A difference raises `Fault`."""

import contextlib
import copy
import math
from unittest import mock

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from optimum import attune
from optimum.attune.patches import experts
from optimum.attune.patches.attention import forward as attention
from optimum.attune.patches.attention import passes
from optimum.attune.patches.layers import forward as layers
from optimum.attune.patches.layers.parts import Fusing
from tests.patches.constants.models import broadcasting
from tests.patches.tiny import LENGTH, loss_of, relative_error

from .inputs import batch_for, real_outputs

TOLERANCE = 1e-4
# A key's bias has no gradient but rounding error, so a gradient counts as at least this share of the largest.
_SMALLEST_GRADIENT = 1e-2
IN_PLACE = "modified by an inplace operation"


class Fault(AssertionError):
    pass


def require_close(error, what):
    if not error < TOLERANCE:  # NaN fails too.
        raise Fault(f"{what}: off by {error:.1e}")
    return error


def gradients_of(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: it.grad for name, it in model.named_parameters() if it.grad is not None}


def gradient_error(ours, theirs):
    """That of the worst parameter."""
    if ours.keys() != theirs.keys():
        return math.inf
    norms = torch.stack([it.norm() for it in theirs.values()])
    errors = torch.stack([(ours[name] - theirs[name]).norm() for name in theirs])
    return (errors / norms.clamp(min=_SMALLEST_GRADIENT * norms.max())).max().item()


def step(model, padding, outputs_of=real_outputs):
    output = outputs_of(model, batch_for(model, padding))
    return output.detach(), gradients_of(model, loss_of(output))


def stock_steps(stock, cases, outputs_of=real_outputs):
    """Outputs and gradients for each pair of `training` and padding."""
    steps = {(training, padding): step(stock.train(training), padding, outputs_of) for training, padding in cases}
    if not all(it.isfinite().all() for output, gradients in steps.values() for it in (output, *gradients.values())):
        raise FloatingPointError("its outputs or gradients are not finite")
    return steps


def compare_steps(patched, expected):
    """The largest error of an output, and of a gradient."""
    errors = []
    for (training, padding), theirs in expected.items():
        ours = step(patched.train(training), padding)
        case = f"in {'train' if training else 'eval'} mode with {padding or 'no'} padding"
        errors.append(
            (
                require_close(relative_error(ours[0], theirs[0]), f"outputs {case}"),
                require_close(gradient_error(ours[1], theirs[1]), f"gradients {case}"),
            )
        )
    return tuple(map(max, zip(*errors, strict=True)))


def short_step(model, **options):
    """The interpreter's time goes with the number of tokens."""
    batch = {name: x[:1, :3] if x.shape[:2] == (3, LENGTH) else x[:1] for name, x in batch_for(model).items()}
    output = real_outputs(model.train(), batch, **options)
    return output.detach(), gradients_of(model, loss_of(output))


def fused_step(stock, **options):
    """`short_step` on Triton's kernels, and the paths that ran. Attention takes them only inside a layer's node."""
    attune.patch(model := copy.deepcopy(stock))
    attention_passes = passes.attention_passes

    def on_triton(*heads, **fields):
        return attention_passes(*heads, **fields | {"backend": "triton"})

    with (
        mock.patch.object(layers, "fusing_backend", return_value="triton"),
        mock.patch.object(layers, "Fusing", return_value=Fusing("triton", chains=True)),
        mock.patch.object(experts, "fusing_backend", return_value="triton"),
        mock.patch.object(passes, "attention_passes", side_effect=on_triton) as asked,
    ):
        results = short_step(model, **options)
    paths = {name for name in ("layers", "experts") if attune.stats(model).paths[name].taken}
    return results, paths | ({"whole layers"} if asked.called else set())


def error_without_masks(patched, expected):
    """Plants a fault: every query sees every key. None if text never reaches the patched attention."""
    attend = attention._attend

    def unmasked(module, query, key, value, mask, backend, options):
        return attend(module, query, key, value, None, backend, options | {"indices": None})

    with torch.no_grad(), mock.patch.object(attention, "_attend", side_effect=unmasked) as planted:
        output = real_outputs(patched.train(), batch_for(patched, "left"))
    return relative_error(output, expected[True, "left"][0]) if planted.called else None


def pair_loss(model, spare_statistics=False):
    """What stops two forwards and one backward, with DDP's broadcast between them: "backward", "broadcast" or None."""
    results = []
    for cause in ("backward", "broadcast"):
        twin = copy.deepcopy(model).train()  # A forward may update running statistics.
        with broadcasting(twin) if cause == "broadcast" else contextlib.nullcontext(lambda it: it()) as run:
            if spare_statistics and cause == "broadcast":
                run.parameters_to_ignore.update(f"model.{name}" for name in _statistics(twin))
                run._assign_modules_buffers()
            losses = [
                run(lambda it=it, twin=twin: loss_of(real_outputs(twin, batch_for(twin, it))))
                for it in (None, "right", "left")
            ]
        chosen, rejected = losses[0] + losses[1], losses[2]
        try:
            results.append(gradients_of(twin, torch.nn.functional.softplus(rejected - chosen)))
        except RuntimeError as error:
            if IN_PLACE not in str(error):
                raise
            return cause
    require_close(gradient_error(*results), "the pair's gradients with the broadcast and without")
    return None


def has_statistics(model):
    return bool(_statistics(model))


def _statistics(model):
    norms = ((path, module) for path, module in model.named_modules() if isinstance(module, _BatchNorm))
    return [name for path, module in norms for name, _ in module.named_buffers(path)]


def outline(model):
    """What `unpatch` must give back, apart from values."""
    return {
        path: (
            type(module),
            type(module._buffers),
            set(vars(module)),
            [(name, id(parameter)) for name, parameter in module._parameters.items()],
            [
                (name, type(buffer), name in module._non_persistent_buffers_set)
                for name, buffer in module._buffers.items()
            ],
            [len(hooks) for name, hooks in vars(module).items() if name.endswith("_hooks")],
            id(config := vars(module).get("config")),
            getattr(config, "_attn_implementation", None),
        )
        for path, module in model.named_modules()
    }


@torch.no_grad()
def compare_unpatched(patched, before, stock):
    attune.unpatch(patched)
    after = outline(patched)
    if changed := [path or "the model" for path in before | after if before.get(path) != after.get(path)]:
        raise Fault(f"unpatch does not restore {changed[0]}")
    ours, theirs = (
        {**model.state_dict(), **dict(model.named_buffers()), "outputs": real_outputs(model, batch_for(model, "left"))}
        for model in (patched.eval(), stock.eval())
    )
    if changed := [name for name in ours | theirs if not torch.equal(ours[name], theirs[name])]:
        raise Fault(f"unpatch does not restore {changed[0]}")
