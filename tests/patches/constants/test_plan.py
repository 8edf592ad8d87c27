"""Which buffers count as constants, and which scalars become floats."""

import itertools
import linecache
import textwrap

import pytest
import torch
import transformers
from torch import nn

from optimum.attune.patches.constants import repair_constants

TEMPLATE = """
import types
import torch
import torch.nn.functional as F
from torch import nn

def halve(tensor):
    tensor.mul_(0.5)

def scaled(x, by):
    return x * by

def age(module):
    module.table.add_(1)

class Averager:
    def __call__(self, module):
        self.step(module)

    @staticmethod
    def step(module):
        module.table.lerp_(module.linear.weight, 0.1)

AVERAGER = Averager()
utilities = types.ModuleType("utilities")
utilities.advance = age

class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("table", torch.rand(4, 4))
        self.register_buffer("scale", torch.tensor(1.7))
        self._fill()

    def _fill(self):
        self.table.clamp_(min=0.1)

    def rows(self):
        return self.table[:2]

    def total(self):
        return self.rows().sum()

    def forward(self, x):
{layer}
        return x

class Other(nn.Module):
    def forward(self, x):
        self.table = x

class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Layer()
        self.other = Other()

    def forward(self, x, callback=None):
{parent}
        return self.layer(x)
"""
USE = "x = x @ self.table\n"
_numbers = itertools.count()


def make(layer, parent="pass", has_source=True):
    source = TEMPLATE.format(layer=textwrap.indent(layer, " " * 8), parent=textwrap.indent(parent, " " * 8))
    file = f"<model {next(_numbers)}>"
    if has_source:
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace = {"__name__": "user_model"}
    exec(compile(source, file, "exec"), namespace)
    return namespace["Parent"]()


def entry_for(model, path="layer.table"):
    entry = next(entry for entry in repair_constants(model) if entry.path == path)
    assert (path in dict(model.named_buffers())) is not entry.applied
    return entry


@pytest.mark.parametrize(
    "layer",
    [
        USE,
        "x *= self.table",
        "x = scaled(x, by=self.table.to(x.dtype).T)",
        "rows = self.table[:2].unsqueeze(0)\nx = x * rows",
        "x = torch.einsum('ij,jk->ik', x, self.table) * 2",
        "x = F.linear(x, self.table)",
        "x = x.masked_fill(self.table, 0)",
        "x = x * self.linear(self.table)",
        "copy = self.table.clone()\ncopy += 1\nx = x * self.table",
        "x.mul_(self.table)",
        "x = x * getattr(self, 'table')",
        "x = x * self.rows()",
    ],
)
def test_reads_leave_a_buffer_constant(layer):
    assert entry_for(make(layer)).applied


@pytest.mark.parametrize(
    "write",
    [
        "self.table = x",
        "self.table += 1",
        "self.table[0] = 1",
        "self.table[0] += 1",
        "self.table.data = x",
        "self.table.data.mul_(0.9).add_(x)",
        "self.table.view(-1)[:2].zero_()",
        "self.table.float().zero_()",
        "self.table.type_as(x).zero_()",
        "del self.table",
        "self.table, x = x, x",
        "view = self.table.T\nview -= 1",
        "a, b = self.table.chunk(2)\nb.zero_()",
        "for row in self.table:\n    row.zero_()",
        "for t in (x, self.table):\n    t.zero_()",
        "(self.table if self.training else x).zero_()",
        "torch.add(x, 1, out=self.table)",
        "torch.relu_(self.table)",
        "torch._foreach_add_([self.table], 1)",
        "torch.transpose(self.table, 0, 1).zero_()",
        "F.relu(self.table, inplace=True)",
        "F.relu(self.table, True)",
        "F.embedding(x, self.table, max_norm=1.0)",
        "F.batch_norm(x, self.table[0], self.table[1], training=True)",
        "nn.init.normal_(self.table)",
        "torch.distributed.all_reduce(self.table)",
        "halve(self.table)",
        "age(self)",
        "self._fill()",
        "self.rows().zero_()",
        "self.register_buffer('table', x)",
        "setattr(self, f'{x.ndim}table'[1:], x)",
        "getattr(self, 'tab' + x.name).zero_()",
        "self._buffers['table'] = x",
        "self.kept = self.table",
        "self.table.numpy()[0] = 1",
        "(lambda: self.table)().zero_()",
    ],
)
def test_any_write_or_escape_keeps_a_buffer_syncing(write):
    assert entry_for(make(USE)).applied
    entry = entry_for(make(USE + write))
    assert not entry.applied
    assert "<model" in entry.detail


@pytest.mark.parametrize(
    "write",
    [
        "self.layer.table.lerp_(x, 0.1)",
        "for child in self.children():\n    child.table = x",
        "for buffer in self.buffers():\n    buffer.mul_(0.9)",
        "self.layer.load_state_dict(callback.state_dict())",
        "self.layer.load_state_dict(x)",
        "callback(self.layer.table)",
        "for buffer in self.buffers():\n    torch.mul(buffer, 0.9, out=buffer)",
        "for buffer in self.buffers():\n    torch.distributed.all_reduce(buffer)",
        "for child in self.children():\n    getattr(child, callback).add_(1)",
        "Averager()(self.layer)",
        "Averager.step(self.layer)",
        "AVERAGER.step(self.layer)",
        "utilities.advance(self.layer)",
    ],
)
def test_a_parent_can_make_a_buffer_state(write):
    assert not entry_for(make(USE, write)).applied


class Decay:
    def update(self, layer):
        layer.table.mul_(0.9)


def test_an_object_that_the_model_holds_can_make_a_buffer_state():
    model = make(USE, "self.decay.update(self.layer)")
    model.decay = Decay()
    assert "written at test_plan.py" in entry_for(model).detail


def test_a_collective_is_a_write_without_source_too():
    assert not entry_for(make(USE + "torch.distributed.all_reduce(self.table)", has_source=False)).applied


def test_a_wrapper_that_writes_takes_back_an_earlier_repair():
    model = make("x = x @ self.rows()", "self.layer.table.zero_()")
    assert entry_for(model.layer, "table").applied
    assert not entry_for(model).applied


def test_a_hook_can_make_a_buffer_state():
    model = make(USE)
    model.layer.register_forward_hook(lambda module, inputs, output: module.table.add_(1))
    assert not entry_for(model).applied


def test_a_training_loop_can_make_a_buffer_state():
    model = make("x = self.linear(x) / self.scale")
    assert "loop at test_plan.py" in entry_for(model, "layer.scale").detail
    for _ in range(2):
        model.layer.scale.mul_(0.5)


@pytest.mark.parametrize("layer", ["pass", "x = x - self.scale", "x = x * (self.scale > 3)"])
def test_saved_state_that_backward_never_needs_is_left(layer):
    assert not entry_for(make(layer), "layer.scale").applied


@pytest.mark.parametrize(
    "module",
    [
        lambda: nn.BatchNorm1d(4),
        lambda: nn.SyncBatchNorm(4),
        lambda: nn.InstanceNorm1d(4, track_running_stats=True),
        lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
        lambda: torch.optim.swa_utils.AveragedModel(nn.Linear(4, 4)),
        lambda: torch.ao.quantization.MovingAverageMinMaxObserver(),
    ],
)
def test_state_of_torch_layers_is_left(module):
    entries = [entry for entry in repair_constants(module()) if entry.path != "eps"]
    assert entries
    assert not any(entry.applied for entry in entries)


def test_dynamic_rope_frequencies_are_left():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    embedding = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding
    assert not entry_for(embedding(transformers.LlamaConfig(rope_parameters=rope)), "inv_freq").applied


class CachedRotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cos_cached", torch.rand(8, 4), persistent=False)

    def forward(self, length):
        return self.cos_cached[:length], length


class RotaryUser(nn.Module):
    def __init__(self):
        super().__init__()
        self.rotary = CachedRotary()

    def forward(self, x):
        cos, length = self.rotary(len(x))
        length += 1
        return x * cos


def test_a_returned_buffer_is_followed_into_the_caller():
    assert entry_for(RotaryUser(), "rotary.cos_cached").applied
    assert not entry_for(CachedRotary(), "cos_cached").applied


def test_shared_memory_is_constant_only_under_all_its_names():
    both = nn.Sequential(RotaryUser(), RotaryUser())
    both[1].rotary.cos_cached = both[0].rotary.cos_cached
    assert [entry.applied for entry in repair_constants(both)] == [True, True]
    both.append(nn.BatchNorm1d(4))
    both[2].running_mean = both[0].rotary.cos_cached[0]
    assert "shares memory with 2.running_mean" in entry_for(both, "0.rotary.cos_cached").detail


def test_without_source_only_a_forward_that_writes_nothing_is_trusted():
    reads, writes = "x = x / self.scale", "self.scale += 1\nx = x / self.scale"
    assert entry_for(make(reads, has_source=False), "layer.scale").applied
    assert "cannot be read" in entry_for(make(writes, has_source=False), "layer.scale").detail


@pytest.mark.parametrize(
    ("layer", "is_float"),
    [
        ("x = self.linear(x) / self.scale", True),
        ("x = self.linear(x)\nx = x @ x.T\nx *= self.scale", True),
        ("x = self.linear(x)\nx = self.scale.to(x.dtype) * x", True),
        ("x = self.scale / self.linear(x)", False),  # a float goes through the reciprocal
        ("x = self.scale * self.linear(x)", False),  # a tensor on the left is rounded to half precision first
        ("x = self.linear(x) * (1 / self.scale)", False),  # a float would be inverted in double precision
        ("x = self.linear(x) * self.scale.exp()", False),
        ("x = torch.minimum(self.linear(x), self.scale)", False),
        ("x = x.sum() * self.scale", False),  # two scalars promote each other
    ],
)
def test_a_scalar_is_a_float_only_with_the_same_bits(layer, is_float):
    model, x = make(layer), torch.randn(64, 4)

    def outputs():
        with torch.autocast("cpu", torch.bfloat16):
            half = model(x)
        return model(x), half

    expected = outputs()
    assert entry_for(model, "layer.scale").applied
    assert isinstance(model.layer.scale, float) is is_float
    torch.testing.assert_close(outputs(), expected, rtol=0, atol=0)
