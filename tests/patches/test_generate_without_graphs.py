"""Where nothing is replayed, `generate` still runs each distinct prompt once, in a loop of ours."""

from unittest import mock

import pytest
import torch
import transformers

from optimum import attune
from optimum.attune.patches import snapshot
from optimum.attune.patches.decoding import ahead, loop
from tests.patches.tiny import batch_for, stock_and_patched

OPTIONS = {"max_new_tokens": 9, "pad_token_id": 0, "eos_token_id": None}


@pytest.mark.parametrize("samples", [False, True])
def test_equal_prompts_run_once_and_give_stocks_tokens(samples):
    stock, patched = stock_and_patched("llama", "cpu")
    inputs = {name: it.repeat_interleave(2, 0) for name, it in batch_for(stock, "left").items()}
    found = []
    with mock.patch.object(loop, "run_ahead", side_effect=loop.run_ahead) as ours:
        for model in (stock, patched):
            torch.manual_seed(0)
            found.append((model.generate(**inputs, **OPTIONS, do_sample=samples).tolist(), torch.rand(1).item()))
    assert found[0] == found[1]
    assert ours.call_count == attune.stats(patched).paths["prefixes"].taken == 1


def test_layers_are_examined_once_unless_the_users_code_may_edit_them():
    def editor(model):
        def edit(ids, scores):
            if ids.shape[1] == length + 2:
                model.model.layers[0].mlp.act_fn = torch.nn.Tanhshrink()
            return scores

        return transformers.LogitsProcessorList([edit])

    stock, patched = stock_and_patched("llama", "cpu")
    inputs = batch_for(stock, None)
    length, options = inputs["input_ids"].shape[1], inputs | OPTIONS
    with mock.patch.object(snapshot, "_checked", side_effect=snapshot._checked) as checked:
        assert torch.equal(patched.generate(**options), unedited := stock.generate(**options))
    assert checked.call_count < OPTIONS["max_new_tokens"]
    ours, theirs = (it.generate(**options, logits_processor=editor(it)) for it in (patched, stock))
    assert torch.equal(ours, theirs)
    assert not torch.equal(ours, unedited)


def _flattens(ids, scores):
    return scores + 0 * ids.view(-1)[0]


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 10**12, "eos_token_id": list(range(0, 96, 2))},
        {"logits_processor": transformers.LogitsProcessorList([_flattens])},
        {"stopping_criteria": transformers.StoppingCriteriaList([transformers.MaxLengthCriteria(2)])},
    ],
    ids=["no limit", "a processor that views", "a limit that is past"],
)
def test_the_loop_takes_what_stocks_does(options, monkeypatch):
    monkeypatch.setattr(ahead, "SLOTS_AHEAD", 3)
    stock, patched = stock_and_patched("llama", "cpu")
    options = batch_for(stock, "left") | OPTIONS | options
    assert torch.equal(patched.generate(**options), stock.generate(**options))
