import copy
import inspect
import pickle

import pytest
import torch
from transformers import xLSTMConfig, xLSTMForCausalLM, xLSTMModel
from transformers.models.xlstm.modeling_xlstm import xLSTMCache

from optimum import attune
from tests.patches.tiny import gradients, loss_of, relative_error

CACHE = list(inspect.signature(xLSTMModel.forward).parameters)[3]
CHUNK = 4


def pair(device, **fields):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 128, "num_hidden_layers": 2, "num_heads": 2, "ffn_proj_factor": 0.5}
    stock = xLSTMForCausalLM(xLSTMConfig(**sizes, chunk_size=CHUNK, eos_token_id=None, **fields))
    with torch.no_grad():
        for name, parameter in stock.named_parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
            if name.endswith("igate_preact.bias"):  # At its initial -10, hardly anything enters the state.
                parameter.zero_()
    patched = copy.deepcopy(stock.to(device))
    attune.patch(patched)
    return stock, patched


def tokens(device, length=2 * CHUNK + 1):
    return torch.randint(3, 32, (2, length), generator=torch.Generator().manual_seed(1)).to(device)


def tensors_of(cache):
    return [cache.seqlen_offset, *(tensor for state in cache.rnn_state.values() for tensor in state)]


def assert_same_cache(ours, theirs):
    torch.testing.assert_close(tensors_of(ours), tensors_of(theirs), rtol=0, atol=0)


def entry_of(model):
    (entry,) = (entry for entry in attune.patch(model).entries if entry.patch == "xlstm")
    return entry


def test_stock_fails_backward_with_its_default_cache(device):
    stock, _ = pair(device)
    try:
        loss_of(stock(tokens(device)).logits).backward()
    except RuntimeError as error:
        message = str(error)
    else:
        pytest.skip("repaired in this version of transformers")
    assert "modified by an inplace operation" in message


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("length", [1, CHUNK, 2 * CHUNK + 1])
def test_backward_with_the_cache_equals_stock_without(device, training, length):
    stock, patched = (model.train(training) for model in pair(device))
    ours, theirs = patched(tokens(device, length)).logits, stock(tokens(device, length), use_cache=False).logits
    assert torch.equal(ours, theirs)
    assert relative_error(gradients(patched, loss_of(ours)), gradients(stock, loss_of(theirs))) < 1e-4


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_cross_segments_joined_by_the_cache(device, checkpointing):
    stock, patched = pair(device)
    if checkpointing:
        patched.gradient_checkpointing_enable()
    ids, cache = tokens(device), xLSTMCache(patched.config, 2, dtype=torch.float32, device=device)
    patched(ids[:, :CHUNK], **{CACHE: cache})
    ours, theirs = patched(ids[:, CHUNK:], **{CACHE: cache}).logits, stock(ids, use_cache=False).logits[:, CHUNK:]
    assert relative_error(ours, theirs) < 1e-4
    assert relative_error(gradients(patched, loss_of(ours)), gradients(stock, loss_of(theirs))) < 1e-4


def test_a_learned_state_gets_a_gradient_and_no_tensor_of_the_caller_is_written(device):
    _, patched = pair(device)
    cache = xLSTMCache(patched.config, 2, dtype=torch.float32, device=device)
    given, fork = tensors_of(cache), copy.copy(cache)
    for tensor in given[1:]:
        tensor.normal_().requires_grad_()
    versions = [tensor._version for tensor in given]
    output = patched(tokens(device), **{CACHE: cache})
    loss_of(output.logits).backward()
    assert output[CACHE] is cache
    assert [tensor._version for tensor in given] == versions
    assert all(tensor.grad.abs().sum() > 0 for tensor in given[1:])
    assert torch.equal(patched(tokens(device), **{CACHE: fork}).logits, output.logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("longest", [CHUNK, 100])
@torch.no_grad()
def test_outputs_and_cache_have_the_bits_of_stock(device, dtype, longest):
    stock, patched = (model.to(dtype).eval() for model in pair(device, max_inference_chunksize=longest))
    for options in ({}, {"output_hidden_states": True}):
        ours, theirs = (model(tokens(device, 2 * CHUNK), **options) for model in (patched, stock))
        assert ours.keys() == theirs.keys()
        torch.testing.assert_close(
            (ours.logits, ours.hidden_states), (theirs.logits, theirs.hidden_states), rtol=0, atol=0
        )
        assert_same_cache(ours[CACHE], theirs[CACHE])
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in tensors_of(ours[CACHE]))


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"do_sample": True}])
def test_generation_equals_stock(device, options):
    outputs = []
    for model in pair(device):
        torch.manual_seed(0)
        settings = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
        outputs.append(model.eval().generate(tokens(device), **settings, **options))
    assert torch.equal(outputs[0].sequences, outputs[1].sequences)
    assert torch.equal(torch.stack(outputs[0].logits), torch.stack(outputs[1].logits))


def test_the_patch_is_reported_belongs_to_one_instance_and_is_reversible(device):
    stock, patched = pair(device)
    assert (entry_of(patched).path, entry_of(patched).applied) == ("backbone", True)
    assert inspect.signature(patched.backbone.forward) == inspect.signature(stock.backbone.forward)
    assert "forward" not in vars(stock.backbone)
    for twin in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert gradients(twin, loss_of(twin(tokens(device)).logits)).any()
    assert all(parameter.grad is None for parameter in patched.parameters())
    attune.unpatch(patched)
    assert vars(patched.backbone).keys() == vars(stock.backbone).keys()


def test_a_forward_of_the_user_is_kept(device):
    class Doubled(xLSTMModel):
        def forward(self, input_ids):
            return 2 * super().forward(input_ids)[0]

    stock, _ = pair(device)
    stock.backbone.forward = print
    for model, reason in ((Doubled(stock.config), "not transformers' own"), (stock, "already replaced")):
        assert not entry_of(model).applied
        assert reason in entry_of(model).detail
    assert stock.backbone.forward is print
