"""A model that replays its decoding step, beside one that does not."""

import copy

import torch
from torch.utils._pytree import tree_leaves

from optimum import attune
from optimum.attune.models.recurrent.outputs import CACHE
from optimum.attune.patches.decoding.session import GRAPHS
from optimum.attune.patches.state import state_of
from tests.models.golden import model_of
from tests.patches.rwkv4.tiny import stock_model
from tests.patches.tiny import batch_for, relative_error, stock_and_patched

NEW = 7
RECURRENT = ("rwkv4", "rwkv6", "gsa")
# One kind of attention call for all families, so that a GPU compiles few kernels.
_FIELDS = {
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"]},
    "gemma2": {"attn_implementation": "eager"},
}


def pair(family, device, **fields):
    """Stock RWKV-4 is wrong in a batch, so the recurrent models are compared with their own ordinary loop."""
    if family not in RECURRENT:
        return stock_and_patched(family, device, **{**_FIELDS.get(family, {}), **fields})
    ordinary = (stock_model() if family == "rwkv4" else model_of(family)).eval().to(device)
    replayed = copy.deepcopy(ordinary)
    attune.patch(ordinary, graph_decoding=False)
    attune.patch(replayed)
    return ordinary, replayed


def kept(model):
    return state_of(model).caches[GRAPHS].kept


def prompt(model, padding="left", rows=3):
    batch = {name: x[:rows] for name, x in batch_for(model, padding).items()}
    return {**batch, "input_ids": batch["input_ids"] % model.config.vocab_size}


def generated(model, inputs=None, **options):
    torch.manual_seed(0)
    defaults = {"max_new_tokens": NEW, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    options = {**defaults, "return_dict_in_generate": True, "output_logits": True, **options}
    return model.generate(**(prompt(model) if inputs is None else inputs), **options)


def assert_same(actual, expected, tolerance=1e-4):
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < tolerance


def assert_generates_alike(ordinary, replayed, inputs=None, **options):
    actual, expected = generated(replayed, inputs, **options), generated(ordinary, inputs, **options)
    assert_same(actual, expected)
    return actual, expected


def assert_same_cache(actual, expected, row=0):
    """Only the first row has no padding, whose keys are unspecified."""
    actual, expected = actual.get(CACHE), expected.get(CACHE)
    assert type(actual) is type(expected)
    if hasattr(expected, "get_seq_length"):
        assert actual.get_seq_length() == expected.get_seq_length()
    for ours, theirs in zip(_tensors(actual), _tensors(expected), strict=True):
        assert relative_error(ours[row], theirs[row]) < 1e-4


def _tensors(cache):
    layers = getattr(cache, "layers", cache) or ()
    parts = [(layer.keys, layer.values) if hasattr(layer, "keys") else layer for layer in layers]
    return [x for x in tree_leaves(parts) if x is not None]
