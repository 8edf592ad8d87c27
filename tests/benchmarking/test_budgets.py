"""Exact budgets for the training step and the decode step of patched models.

Two rules make them independent of the versions of torch and transformers. A line outside this package may spend no
more than it does in the stock model. The package's own lines must add up to exactly what budgets.json records.
Record again, after a deliberate change, with ATTUNE_RECORD_BUDGETS=1.
"""

import copy
import dataclasses
import functools
import json
import linecache
import os
from pathlib import Path

import pytest
import torch
import transformers

from optimum import attune
from optimum.attune.benchmarking import Budget, count_budget
from optimum.attune.benchmarking.budget import Cost, Line
from optimum.attune.patches.attention import forward as attention_forward
from tests.ops.recurrences.cases import Case, each_operation
from tests.ops.recurrences.oracle import evaluate, on_backend
from tests.patches.constants.models import NormFactorAttention, NormFactorModel, tokens
from tests.patches.tiny import batch_for, tiny_config, tiny_model

PACKAGE = Path(attune.__file__).parent
RECORD = Path(__file__).with_name("budgets.json")
MODELS = ["llama", "mistral", "gpt2", "gemma2", "gpt_neo", "bert", "t5", "whisper", "norm_factor"]
FIELDS = {"gpt_neo": {"attention_types": [[["global", "local"], 1]]}, "t5": {"decoder_start_token_id": 0}}
STEPS = ["train", "decode"]
# `portable` is called through the same operation as the GPU kernels are, so it stands for their call path.
BACKENDS = ["cpu", "portable"]


@functools.cache
def stock_model(name):
    torch.manual_seed(0)
    if name == "norm_factor":
        return NormFactorModel()
    if name == "whisper":
        sizes = {"num_mel_bins": 8, "max_source_positions": 6, "max_target_positions": 32}
        config = tiny_config(name, **sizes, begin_suppress_tokens=None)
        return transformers.WhisperForConditionalGeneration(config)
    return tiny_model(name, **FIELDS.get(name, {}))


def inputs_for(model):
    if isinstance(model, NormFactorModel):
        return {"input_ids": tokens()}
    batch = batch_for(model)
    if model.config.model_type == "whisper":
        return {"input_features": torch.ones(3, 8, 12), "decoder_input_ids": batch["decoder_input_ids"]}
    return batch


def counted(function):
    function()  # A first call fills caches.
    with count_budget() as budget:
        function()
    return budget


def measure(model, step):
    inputs = inputs_for(model)
    model.train(step == "train")
    if step == "train":
        return counted(lambda: (model.zero_grad(), model(**inputs)[0].sum().backward()))
    if not isinstance(model, transformers.GenerationMixin):
        return counted(torch.no_grad()(lambda: model(**inputs)))

    def generate(count):
        transformers.GenerationMixin.generate(model, **inputs, do_sample=False, max_new_tokens=count, eos_token_id=None)

    return counted(lambda: generate(3)).excess_over(counted(lambda: generate(2)))


@functools.cache
def stock_budget(name, step):
    return measure(stock_model(name), step)


def patched_model(name, backend="portable", edit=None):
    model = copy.deepcopy(stock_model(name))
    if edit:
        edit(model)
    attune.patch(model, backend=backend)
    return model


def split(budget):
    """Our lines, and all others. Views are dropped: their number is torch's choice, and they move no data."""
    ours, others = [], []
    for line, cost in budget.lines.items():
        cost = dataclasses.replace(cost, views=0)
        if Path(line.file).is_relative_to(PACKAGE):
            ours.append((dataclasses.replace(line, file=Path(line.file).relative_to(PACKAGE).as_posix()), cost))
        else:
            others.append((line, cost))
    return Budget(ours), Budget(others)


def recorded(key):
    rows = json.loads(RECORD.read_text())[key]
    return Budget((Line(*place.split(" | ", 2), number=0), Cost(**cost)) for place, cost in rows.items())


def record(key, budget):
    budgets = json.loads(RECORD.read_text())
    budgets[key] = {
        f"{line.file} | {line.function} | {line.text}": {name: count for name, count in vars(cost).items() if count}
        for line, cost in budget.lines.items()
    }
    blocks = [
        f"{json.dumps(name)}: {{" + ",".join(f"\n  {json.dumps(k)}: {json.dumps(v)}" for k, v in rows.items()) + "\n}"
        for name, rows in sorted(budgets.items())
    ]
    RECORD.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


def check(budget, name, step, backend="portable"):
    ours, others = split(budget)
    if extra := others.excess_over(stock_budget(name, step)):
        raise AssertionError(f"spent beyond the stock model: {extra}")
    assert_as_recorded(ours, f"{name} {step} {backend}")


def assert_as_recorded(ours, key):
    allowed = recorded(key)
    if ours.total != allowed.total:
        raise AssertionError(
            f"spent {ours.total}, but {allowed.total} is recorded.\nMore: {ours.excess_over(allowed)}\n"
            f"Less: {allowed.excess_over(ours)}\nIf that is meant, run this test with ATTUNE_RECORD_BUDGETS=1."
        )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("name", MODELS)
def test_patched_model_keeps_its_budget(name, step, backend):
    budget = measure(patched_model(name, backend), step)
    assert budget.total.operations > 0
    if os.environ.get("ATTUNE_RECORD_BUDGETS") == "1":
        record(f"{name} {step} {backend}", split(budget)[0])
    check(budget, name, step, backend)


def recurrence_budget(operation, step, backend):
    case = Case(operation, length=130, loss=("out",)) if step == "train" else Case(operation, length=1, loss=())
    call = case.build("cpu", torch.float32)
    return split(counted(lambda: evaluate(on_backend(operation, backend), call)))[0]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("step", STEPS)
@each_operation
def test_recurrence_keeps_its_budget(operation, step, backend):
    budget = recurrence_budget(operation, step, backend)
    assert (budget.total.operations, budget.total.copies, budget.total.host_reads) == (1 + (step == "train"), 0, 0)
    if os.environ.get("ATTUNE_RECORD_BUDGETS") == "1":
        record(f"{operation} {step} {backend}", budget)
    assert_as_recorded(budget, f"{operation} {step} {backend}")


def assert_caught(model, name, step, culprit):
    with pytest.raises(AssertionError) as failure:
        check(measure(model, step), name, step)
    assert any(".py:" in row and row.endswith(culprit) for row in str(failure.value).splitlines()), failure.value


def clone_scale(layer, inputs):
    layer.norm_factor.clone()


def clone_mask(layer, inputs):
    inputs["attention_mask"] = inputs["attention_mask"].clone()


def read_scale(layer, inputs):
    layer.norm_factor.item()


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("plant", [clone_scale, clone_mask, read_scale])
def test_one_line_planted_in_one_llama_attention_layer_is_named(plant, step):
    def edit(model):
        layer = model.model.layers[1].self_attn
        layer.register_buffer("norm_factor", torch.tensor(1 / layer.scaling))
        layer.register_forward_pre_hook(lambda module, args, inputs: plant(module, inputs), with_kwargs=True)

    culprit = linecache.getline(__file__, plant.__code__.co_firstlineno + 1).strip()
    assert_caught(patched_model("llama", edit=edit), "llama", step, culprit)


class ClonesItsMask(NormFactorAttention):
    def forward(self, hidden):
        self.bias.clone()
        return super().forward(hidden)


class ClonesItsScale(NormFactorAttention):
    def forward(self, hidden):
        self.norm_factor.clone()
        return super().forward(hidden)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("layer", "culprit"), [(ClonesItsMask, "self.bias.clone()"), (ClonesItsScale, "self.norm_factor.clone()")]
)
def test_a_cloned_constant_is_named(layer, culprit, step):
    model = patched_model("norm_factor", edit=lambda model: setattr(model, "attention", layer()))
    assert_caught(model, "norm_factor", step, culprit)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("culprit", ["torch.tensor(module.scaling).clone()", "k.clone()", "q[0, 0, 0, 0].item()"])
def test_one_line_planted_in_our_own_call_path_is_named(culprit, step, monkeypatch):
    source = f"def planted(module, q, k, *others):\n    {culprit}\n    return attend(module, q, k, *others)\n"
    file = str(PACKAGE / "planted.py")
    monkeypatch.setitem(linecache.cache, file, (len(source), None, source.splitlines(keepends=True), file))
    namespace = {"torch": torch, "attend": attention_forward._attend}
    exec(compile(source, file, "exec"), namespace)
    monkeypatch.setattr(attention_forward, "_attend", namespace["planted"])
    assert_caught(patched_model("llama"), "llama", step, culprit)
