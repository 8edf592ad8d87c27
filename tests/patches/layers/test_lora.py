"""LoRA inside the chains of a layer, against PEFT on the stock model."""

import copy
import gc

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from optimum import attune
from optimum.attune.patches import probe
from tests.patches.layers.test_nodes import chains_in, short_batch
from tests.patches.tiny import loss_of, relative_error, tiny_model

pytest.importorskip("triton")
FIELDS = {"qwen2": {"layer_types": ["full_attention"]}}


def pair(device, family="llama", dtype=torch.float32, base=lambda model: model, **options):
    stock = base(tiny_model(family, "eager", num_hidden_layers=1, **FIELDS.get(family, {})).to(dtype)).to(device)
    torch.manual_seed(1)
    config = LoraConfig(
        **{"target_modules": "all-linear", "r": 4, "lora_alpha": 6, "init_lora_weights": False} | options
    )
    stock = get_peft_model(stock, config).train()
    patched = copy.deepcopy(stock)
    attune.patch(patched, None if device.type == "cuda" else "triton", skip_padding=False)
    return stock, patched


def step(model, seed=0):
    """The logits, and the gradients as one vector."""
    model.zero_grad()
    torch.manual_seed(seed)
    out = model(**short_batch(model), use_cache=False).logits
    loss_of(out).backward()
    return out, torch.cat([it.grad.flatten() for it in model.parameters() if it.grad is not None])


def assert_same(patched, stock, limit=1e-4):
    ours, theirs = step(patched), step(stock)
    assert max(map(relative_error, ours, theirs)) < limit
    return ours[0]


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("qwen2", {"lora_dropout": 0.3, "bias": "all"}), ("phi3", {"use_rslora": True}), ("bert", {})],
)
def test_a_layer_with_adapters_is_still_one_node(family, options, device):
    stock, patched = pair(device, family, **options)
    assert chains_in(assert_same(patched, stock)) == 1 + (family == "bert")  # Its attention has dropout.


def test_a_checkpointed_mlp_holds_five_wide_tensors_in_its_backward_pass(device, monkeypatch):
    """The gate, the up, their gradients, and the gradient that the down projection's base gave."""
    from optimum.attune.backends.triton.layers import glu

    stock, patched = pair(device)
    for model in (stock, patched):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    results, seen, launch = [], [], glu.launch

    def watched(kernel, programs, spec, tensors):
        if kernel is glu.glu_kernel:
            results.append(StorageWeakRef(tensors[-1].untyped_storage()))
        else:
            if device.type == "cpu":
                gc.collect()  # The interpreter leaves a kernel's arguments in a cycle.
            seen.append((all(it.expired() for it in results), tensors[2].data_ptr() == tensors[4].data_ptr()))
        launch(kernel, programs, spec, tensors)

    monkeypatch.setattr(glu, "launch", watched)
    assert_same(patched, stock)
    assert seen == [(True, True)]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_chains_and_repeats_no_more_products(reentrant, device):
    class Products(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
                self.count += min(*args[-1].shape, *args[-2].shape[1:]) > 8 and len(args[-2]) != 4  # not an adapter's
            return op(*args, **(kwargs or {}))

    models, counts = pair(device), []
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
        out = model(**short_batch(model)).logits
        with Products() as products:
            loss_of(out).backward()
        counts.append(products.count)
    # The reentrant kind builds its graph in backward.
    assert chains_in(assert_same(*models[::-1]), "_RecomputedChainBackward") == (not reentrant)
    assert 0 < counts[1] <= counts[0]


@pytest.mark.parametrize("autocast", [False, True])
def test_float32_adapters_on_a_half_precision_base(autocast, device):
    half = torch.bfloat16 if device.type == "cuda" else torch.float16
    stock, patched = pair(device, dtype=half)
    truth = step(copy.deepcopy(stock).double())
    with torch.autocast(device.type, half, enabled=autocast):
        theirs, ours = step(stock), step(patched)
    assert (ours[0].dtype, ours[1].dtype, chains_in(ours[0])) == (half, torch.float32, 1)
    assert all(
        relative_error(a, true) <= 2 * relative_error(b, true) for a, b, true in zip(ours, theirs, truth, strict=True)
    )


def test_adapters_are_disabled_switched_scaled_and_merged_as_on_stock(device):
    models = pair(device)[::-1]

    def assert_alike():
        with torch.no_grad():
            ours, theirs = (model(**short_batch(model)).logits for model in models)
        assert relative_error(ours, theirs) < 1e-5
        return theirs

    seen = [assert_alike()]
    with models[0].disable_adapter(), models[1].disable_adapter():
        seen.append(assert_alike())
    for change in (
        lambda model: model.add_adapter(
            "other", LoraConfig(target_modules=["v_proj", "up_proj"], init_lora_weights=False)
        ),
        lambda model: model.set_adapter("other"),
        lambda model: model.get_base_model().model.layers[0].mlp.up_proj.scale_layer(3.0),
        lambda model: model.base_model.set_adapter(["default", "other"]),
        lambda model: model.merge_adapter(),
    ):
        for model in models:
            torch.manual_seed(2)
            change(model)
        seen.append(assert_alike())
    assert len({round(it.sum().item(), 2) for it in seen}) == 5


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True, "target_modules": ["q_proj"]}])
def test_other_variants_stay_right(options, device):
    assert_same(*pair(device, "qwen2", **options)[::-1])


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_base(bits, device, tmp_path):
    pytest.importorskip("bitsandbytes")
    import transformers

    def quantised(model):
        model.save_pretrained(tmp_path)
        config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
        return type(model).from_pretrained(
            tmp_path, quantization_config=config, device_map={"": device}, dtype=torch.float32
        )

    models = []
    for _ in range(2):  # Quantised weights are not copied faithfully.
        torch.manual_seed(1)
        base = quantised(tiny_model("llama", num_hidden_layers=1, hidden_size=64, intermediate_size=64))
        models.append(get_peft_model(base, LoraConfig(target_modules="all-linear", init_lora_weights=False)).train())
    report = attune.patch(models[0], None if device.type == "cuda" else "triton", skip_padding=False)
    assert "LoRA" in str(report)
    out = assert_same(*models, limit=1e-4 if bits == 4 else 2e-2)  # With 8 bits the activations are rounded too.
    assert (chains_in(out) == 1) == (bits == 4)


def test_a_trial_leaves_the_unmerging_to_the_real_layers(device, monkeypatch):
    """PEFT unmerges a disabled adapter in the next call, and notes that in a list."""
    monkeypatch.setattr(probe, "_results", {})
    stock, patched = pair(device)
    logits = []
    for model in (stock, patched):
        model.merge_adapter()
        with model.disable_adapter():
            logits.append(model(**short_batch(model)).logits)
    assert relative_error(*logits) < 1e-4
    torch.testing.assert_close(patched.state_dict(), stock.state_dict())
