"""Any family, padding, head or loss, and edit after the patch: outputs and gradients are stock's."""

import copy
import pickle
from unittest import mock

import hypothesis
import torch
from hypothesis import strategies as st
from torch import nn

from optimum import attune
from optimum.attune.patches.padding import reasons
from optimum.attune.runtime.evidence import CLEAN_PASSES
from tests.patches.padding.cases import pair
from tests.patches.tiny import VOCABULARY, gradients, relative_error

FAMILIES = ("llama", "mistral", "qwen3", "gemma3_text", "phi3", "gpt2", "bert", "mixtral", "olmo2")
ROWS, LENGTH = 3, 7


def _own_labels(model, batch, real):
    return model(**batch, labels=batch["input_ids"].masked_fill(~real, -100))


def _scored_by_caller(where):
    def run(model, batch, real):
        output = model(**batch)
        return type(output)(loss=output.logits[where(real)].sin().mean(), logits=output.logits)

    return run


# The head, and what makes a loss with it.
LOSSES = {
    "its own": (None, _own_labels),
    "labels on padding": (None, lambda model, batch, real: model(**batch, labels=batch["input_ids"])),
    "the caller's, masked": (None, _scored_by_caller(lambda real: real)),
    "the caller's, unmasked": (None, _scored_by_caller(torch.ones_like)),
    "a classifier's": ("ForSequenceClassification", lambda model, batch, real: model(**batch, labels=real.sum(1) % 2)),
}


def _set_everywhere(name, value):
    def edit(model):
        for module in model.modules():
            if name in vars(module):
                setattr(module, name, value)

    return edit


def _last_linear(model):
    return [it for it in model.base_model.modules() if getattr(it, "weight", torch.ones(1)).ndim == 2][-2]


def _subclass(model):
    class Shifted(type(model.base_model)):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output["last_hidden_state"] = output[0] + output[0].roll(1, 1)
            return output

    model.base_model.__class__ = Shifted


def _mix(module, args):
    return (args[0] + args[0].roll(1, 1),)


def _hook(model):
    next(
        it for it in model.base_model.modules() if isinstance(it, nn.Linear) or hasattr(it, "nf")
    ).register_forward_pre_hook(_mix)


# Each edits a model, or returns another.
EDITS = {
    "none": lambda model: None,
    "a scale": _set_everywhere("scaling", 0.9),
    "an epsilon": lambda model: [_set_everywhere(name, 0.1)(model) for name in ("eps", "variance_epsilon")] and None,
    "bidirectional": _set_everywhere("is_causal", False),
    "a frozen weight": lambda model: _last_linear(model).requires_grad_(False) and None,
    "a hook that mixes": _hook,
    "a class": _subclass,
    "the config": lambda model: setattr(model.config, "output_hidden_states", True),
    "checkpointing": lambda model: model.gradient_checkpointing_enable(),
    "a copy": copy.deepcopy,
    "a pickle": lambda model: pickle.loads(pickle.dumps(model)),
}
rows = st.lists(st.booleans(), min_size=LENGTH, max_size=LENGTH).filter(any)
masks = st.tuples(st.lists(rows, min_size=ROWS, max_size=ROWS), st.sampled_from(["left", "right", "holes"]))


@hypothesis.settings(max_examples=60, deadline=None, derandomize=True, database=None)
@hypothesis.given(*map(st.sampled_from, (FAMILIES, list(LOSSES), list(EDITS), (None, "reference"))), masks)
def test_a_patched_model_equals_stock(family, loss, edit, backend, mask):
    head, run = LOSSES[loss]
    real = torch.tensor(mask[0])
    real = real if mask[1] == "holes" else real.sort(1, descending=mask[1] == "right").values
    ids = torch.randint(3, VOCABULARY, real.shape, generator=torch.Generator().manual_seed(0)) * real
    batch = {"input_ids": ids, "attention_mask": real.long()}
    models = pair(family, "cpu", head, skip_padding=None)
    attune.patch(models[1], backend)
    stock, patched = (EDITS[edit](model) or model for model in models)
    theirs = run(stock, batch, real)
    hypothesis.assume(theirs.loss.isfinite())
    expected = gradients(stock, theirs.loss)
    with mock.patch.object(reasons, "_pays", return_value=True):
        for _ in range(CLEAN_PASSES + 1):
            ours = run(patched, batch, real)
            seen = slice(None) if head else real
            assert relative_error(ours.logits[seen], theirs.logits[seen]) < 1e-4
            assert relative_error(ours.loss, theirs.loss) < 1e-4
            assert relative_error(gradients(patched, ours.loss), expected) < 1e-4
