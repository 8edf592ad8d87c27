"""A repaired model behaves as the stock one in everything but the broadcast."""

import copy
import gc
import io
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from optimum import attune
from optimum.attune.benchmarking import count_budget
from tests.patches.spies import host_reads_and_copies
from tests.patches.tiny import tiny_model

from .models import NAMES, NormFactorModel, broadcasting, build, pair_gradients, repair_constants, tokens

each_model = pytest.mark.parametrize("name", NAMES)
with_scalars = pytest.mark.parametrize("name", ["gemma", "norm_factor"])


def stock_and_repaired(name):
    stock, model = build(name), build(name)
    repair_constants(model)
    return stock, model


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_output(model, stock, device="cpu"):
    assert_identical(model(tokens(device=device))[0], stock(tokens(device=device))[0])


def assert_repaired(model, stock):
    assert_identical(pair_gradients(model, broadcasting), pair_gradients(stock))


def layout(model):
    return [
        (
            type(module),
            sorted(vars(module)),
            type(module._buffers),
            [(name, buffer.dtype, buffer.tolist()) for name, buffer in module._buffers.items()],
            module._non_persistent_buffers_set,
            len(module._load_state_dict_post_hooks),
        )
        for module in model.modules()
    ]


@each_model
def test_pair_loss_survives_rewritten_buffers_only_when_repaired(name, device):
    stock, model = (m.to(device) for m in stock_and_repaired(name))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pair_gradients(stock, broadcasting)
    torch.testing.assert_close(pair_gradients(model, broadcasting), pair_gradients(stock), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("apertus", {}),  # scalars that must stay tensors
        ("big_bird", {"attention_type": "original_full"}),  # handed through a helper that returns a tuple
        ("canine", {"downsampling_rate": 2, "num_hash_buckets": 64}),  # beside attributes with computed names
        ("minimax", {}),  # tables that are in the state dict
    ],
)
def test_other_kinds_of_constant_in_transformers(model_type, fields):
    stock = tiny_model(model_type, **fields)
    model = copy.deepcopy(stock)
    repair_constants(model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pair_gradients(stock, broadcasting)
    assert_repaired(model, stock)


class Operands(TorchDispatchMode):
    """The second operand of each product and quotient."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mul, torch.ops.aten.div):
            self.seen.append(args[1])
        return func(*args, **(kwargs or {}))


def floats_used(module, x):
    with Operands() as operands:
        module(x)
    return [it for it in operands.seen if type(it) is float]


def test_scalars_are_python_floats_and_stay_so_through_a_cast():
    gemma, plain = stock_and_repaired("gemma")[1], stock_and_repaired("norm_factor")[1]
    for dtype in (torch.float32, torch.bfloat16):
        assert floats_used(gemma.to(dtype).embed_tokens, tokens()) == [torch.tensor(24**0.5).to(dtype).item()]
        assert floats_used(plain.to(dtype), tokens()) == [torch.tensor(12**0.5).to(dtype).item()]


@each_model
def test_constants_stay_visible(name):
    stock, model = build(name), build(name)
    attune.patch(model)
    model(tokens())
    assert_identical(dict(model.named_buffers()), dict(stock.named_buffers()))
    assert all(model.get_buffer(path) is buffer for path, buffer in model.named_buffers())


WRITES = {
    "fill": lambda layer: layer.norm_factor.fill_(8),
    "data": lambda layer: layer.norm_factor.data.fill_(8),
    "new data": lambda layer: setattr(layer.norm_factor, "data", torch.tensor(8.0)),
    "buffers": lambda layer: [it.copy_(torch.tensor(8.0)) for it in layer.buffers() if not it.ndim],
    "state dict": lambda layer: layer.state_dict()["norm_factor"].mul_(3),
    "registered again": lambda layer: layer.register_buffer("norm_factor", torch.tensor(8.0)),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_float_follows_every_write(write):
    stock, model = stock_and_repaired("norm_factor")
    before = model(tokens())[0]
    for it in (stock, model):
        WRITES[write](it.attention)
    assert not torch.equal(model(tokens())[0], before)
    assert_same_output(model, stock)


def test_an_averaged_model_computes_with_what_it_saves():
    model, source = NormFactorModel(norm_factor=2.0), NormFactorModel(norm_factor=8.0)
    attune.patch(model)
    averaged = torch.optim.swa_utils.AveragedModel(model)
    averaged(tokens())
    averaged.update_parameters(source)
    assert averaged.state_dict()["module.attention.norm_factor"] == 8.0
    assert_same_output(averaged, source)


class Uses(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use = use
        self.register_buffer("scale", torch.tensor(0.3))

    def forward(self, x):
        return self.use(self, x)


def _decays(module, x):
    module.scale *= 0.5
    return x * module.scale


USES = [
    lambda it, x: it.scale * x,
    lambda it, x: it.scale / x,
    lambda it, x: x - it.scale**-0.5,
    lambda it, x: x.sum() * it.scale,
    lambda it, x: x.long() * it.scale,
    lambda it, x: torch.minimum(x, it.scale.to(x.dtype)),
    lambda it, x: x * torch.exp(it.scale) + it.scale.sqrt(),
    lambda it, x: x.clone().div_(it.scale),
    lambda it, x: torch.where(x > it.scale, x, -it.scale),
    lambda it, x: it.scale,
    lambda it, x: x * it.scale.add_(1),
    _decays,
]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_use_of_a_scalar_has_stocks_bits(use, dtype, device):
    stock, model, x = Uses(use).to(device), Uses(use).to(device), 3 * torch.randn(64, 4, device=device).to(dtype)
    repair_constants(model)
    for _ in range(5):
        assert_identical(model(x), stock(x))
    assert_identical(model.state_dict(), stock.state_dict())


@each_model
def test_a_step_under_ddp_neither_copies_nor_reads_a_constant(name):
    _, model = stock_and_repaired(name)
    with broadcasting(model) as run:
        for _ in range(3):
            run(lambda: model(tokens()))
        versions = [it._version for it in model.buffers()]
        with host_reads_and_copies() as reads, count_budget() as budget:
            run(lambda: None)
        assert run.modules_buffers == []
    assert (reads.count, budget.total.copies) == (0, 0)
    assert [it._version for it in model.buffers()] == versions


@with_scalars
@pytest.mark.parametrize("casts", ["float32", "bfloat16", "float16", "float64", "bfloat16 float32"])
@pytest.mark.parametrize("autocast", [False, True])
def test_same_bits_after_moves_and_casts(name, casts, autocast, device):
    stock, model = stock_and_repaired(name)
    for dtype in casts.split():
        stock.to(device, getattr(torch, dtype))
        model.to(device, getattr(torch, dtype))
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast and casts == "float32"):
        assert_same_output(model, stock, device)


def test_gemma_rounds_a_float32_scale_to_its_weights():
    stock, model = stock_and_repaired("gemma")
    for embedding in (stock.embed_tokens, model.embed_tokens):
        embedding.weight.data = embedding.weight.data.bfloat16()
    assert floats_used(model.embed_tokens, tokens())
    assert_identical(model.embed_tokens(tokens()), stock.embed_tokens(tokens()))


@each_model
def test_state_dict_has_the_same_keys_order_and_bits(name):
    stock, model = stock_and_repaired(name)
    assert list(model.state_dict()) == list(stock.state_dict())
    assert_identical(model.state_dict(), stock.state_dict())


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_updates_a_float(assign):
    model, other = stock_and_repaired("norm_factor")[1], NormFactorModel(norm_factor=5.0)
    model.load_state_dict(copy.deepcopy(other.state_dict()), strict=True, assign=assign)
    assert floats_used(model, tokens()) == [5.0]
    assert_repaired(model, other)


def test_assigning_a_tensor_replaces_a_float():
    stock, model = stock_and_repaired("norm_factor")
    stock.attention.norm_factor, model.attention.norm_factor = torch.tensor(7.0), torch.tensor(7.0)
    assert model.state_dict()["attention.norm_factor"] == 7.0
    assert_repaired(model, stock)


def test_deleting_a_constant_leaves_no_float_behind():
    model = stock_and_repaired("norm_factor")[1]
    del model.attention.norm_factor
    assert not hasattr(model.attention, "norm_factor")


@pytest.mark.parametrize("name", ["gemma", "bert", "gpt_neo"])
@pytest.mark.parametrize("start", ["meta", "cpu"])
def test_to_empty_then_initialise(name, start):
    with torch.device(start):
        model = build(name)
    assert any(entry.applied for entry in repair_constants(model))
    stock = build(name)
    model.to_empty(device="cpu").apply(model._init_weights)
    model.load_state_dict(stock.state_dict())
    assert_repaired(model, stock)


def test_initialiser_can_write_to_a_float():
    stock, model = stock_and_repaired("gemma")
    nn.init.constant_(stock.embed_tokens.embed_scale, 3.0)
    nn.init.constant_(model.embed_tokens.embed_scale, 3.0)
    assert_repaired(model, stock)


@each_model
def test_repair_is_idempotent_and_restore_is_exact(name):
    stock, model = build(name), build(name)
    entries = repair_constants(model)
    once = layout(model)
    assert repair_constants(model) == entries
    assert layout(model) == once
    attune.unpatch(model.bfloat16())
    assert layout(model) == layout(stock.bfloat16())


def through_pickle(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@each_model
@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_a_copy_is_repaired_and_independent(name, duplicate):
    stock, model = stock_and_repaired(name)
    before = layout(model)
    twin = duplicate(model).bfloat16()
    assert_repaired(twin, stock.bfloat16())
    attune.unpatch(twin)
    assert layout(twin) == layout(stock)
    assert layout(model) == before
    assert_same_output(model, build(name))


def test_a_repaired_model_is_freed_without_the_garbage_collector():
    model = stock_and_repaired("gemma")[1]
    weight = weakref.ref(model.embed_tokens.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_save_pretrained_loads_in_stock_transformers(tmp_path):
    stock, model = stock_and_repaired("gemma")
    model.save_pretrained(tmp_path)
    assert_same_output(transformers.AutoModel.from_pretrained(tmp_path), stock)


@pytest.mark.parametrize("repair_first", [False, True])
@pytest.mark.parametrize(
    ("name", "targets", "saved"),
    [("gemma", ["q_proj"], ["embed_tokens"]), ("gemma", ["embed_tokens"], None), ("bert", ["query"], ["embeddings"])],
)
def test_survives_peft(name, targets, saved, repair_first):
    peft = pytest.importorskip("peft")
    stock, model = stock_and_repaired(name) if repair_first else (build(name), build(name))

    def wrap(inner):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=targets, modules_to_save=saved, init_lora_weights=False)
        return peft.get_peft_model(inner, config)

    stock, model = wrap(stock), wrap(model)
    if not repair_first:
        repair_constants(model)
    assert_repaired(model, stock)
    assert_same_output(model.merge_and_unload(), stock.merge_and_unload())


@each_model
@pytest.mark.parametrize("repair_first", [False, True])
def test_accelerate_offloads_constants(name, repair_first):
    accelerate = pytest.importorskip("accelerate")
    stock, model = stock_and_repaired(name) if repair_first else (build(name), build(name))
    accelerate.cpu_offload(model, torch.device("cpu"), offload_buffers=True)
    assert any(entry.applied for entry in repair_constants(model))
    assert all(tensor.is_meta for tensor in model.state_dict().values())
    for _ in range(2):
        assert_same_output(model, stock)


@with_scalars
@pytest.mark.parametrize("offload_buffers", [False, True])
def test_accelerate_hooks_come_off_again(name, offload_buffers):
    hooks = pytest.importorskip("accelerate.hooks")
    stock, model = build(name), build(name)
    hooks.attach_align_device_hook(
        model, "cpu", offload=True, weights_map=stock.state_dict(), offload_buffers=offload_buffers
    )
    repair_constants(model)
    assert_same_output(model, stock)
    hooks.remove_hook_from_submodules(model)
    assert_repaired(model, stock)


def test_accelerate_loads_a_checkpoint_into_a_float(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, other = stock_and_repaired("norm_factor")[1], NormFactorModel(norm_factor=5.0)
    accelerate.Accelerator(cpu=True).save_model(other, tmp_path)
    accelerate.load_checkpoint_in_model(model, str(tmp_path), device_map={"": "cpu"})
    assert_repaired(model, other)


@each_model
def test_data_parallel_gives_each_replica_its_constants(name, monkeypatch):
    """Simulated: the second device is `meta`."""
    replicate = nn.parallel.replicate
    monkeypatch.setitem(replicate.__globals__, "_get_device_index", lambda device, optional: device)
    monkeypatch.setitem(
        replicate.__globals__,
        "_broadcast_coalesced_reshape",
        lambda tensors, devices, detach: [[tensor.to(device) for tensor in tensors] for device in devices],
    )
    stock, model = stock_and_repaired(name)
    here, there = replicate(model, ["cpu", "meta"])
    assert {b.device.type for module in there.modules() for b in module._buffers.values()} == {"meta"}
    assert_same_output(here, stock)
    assert_repaired(model, stock)


@with_scalars
def test_compiles_to_one_graph(name):
    """Stock is compiled too: transformers then gives SDPA a mask and repeated heads, which rounds differently."""
    torch.compiler.reset()
    stock, model = (torch.compile(it, fullgraph=True, backend="eager") for it in stock_and_repaired(name))
    assert_repaired(model, stock)


class ListsItsBuffers(NormFactorModel):
    def forward(self, input_ids):
        return super().forward(input_ids.to(next(self.buffers()).device))


@pytest.mark.parametrize("compiles", [False, True])
def test_a_model_still_sees_its_own_constants(compiles):
    stock = ListsItsBuffers()
    model = copy.deepcopy(stock)
    assert all(entry.applied for entry in repair_constants(model))
    assert_repaired(torch.compile(model, fullgraph=True, backend="eager") if compiles else model, stock)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, x):
        return self.linear(x) / self.scale


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_float_can_be_scripted():
    model, x = Scaled(), torch.randn(2, 4)
    expected = model(x)
    repair_constants(model)
    assert_identical(torch.jit.script(model)(x), expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_traces_with_torchscript():
    stock, model = stock_and_repaired("norm_factor")
    assert_same_output(torch.jit.trace(model, tokens()), stock)


@pytest.mark.parametrize("strict", [False, True])
def test_exports(strict):
    stock, model = stock_and_repaired("norm_factor")
    assert_same_output(torch.export.export(model, (tokens(),), strict=strict).module(), stock)
    assert_repaired(model, stock)


def test_functional_call_overrides_a_float():
    model, other = stock_and_repaired("norm_factor")[1], NormFactorModel(norm_factor=5.0)
    before = model(tokens())[0]
    assert_identical(torch.func.functional_call(model, other.state_dict(), tokens())[0], other(tokens())[0])
    assert_identical(model(tokens())[0], before)
