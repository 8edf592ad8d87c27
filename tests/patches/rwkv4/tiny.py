"""A tiny RWKV-4, and an oracle for it that shares no code with transformers or with the package."""

import contextlib
import copy
import functools
import warnings
from unittest import mock

import torch
import transformers
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from optimum import attune
from optimum.attune.backends import registry

VOCABULARY, WIDTH, LAYERS = 48, 16, 3


@functools.cache
def _template(**fields):
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_hidden_layers": LAYERS, "rescale_every": 1}
    # With so small an epsilon the rescaling of eval mode changes nothing, and one oracle serves both modes.
    config = transformers.RwkvConfig(**{**sizes, "layer_norm_epsilon": 1e-12, "eos_token_id": None, **fields})
    model = transformers.RwkvForCausalLM(config)
    model.rwkv.ln_out.eps = config.layer_norm_epsilon
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model.eval()


def stock_model(device="cpu", **fields):
    """The same weights on every call, in eval mode, before any forward pass."""
    return copy.deepcopy(_template(**fields)).to(device)


def patched_model(device="cpu", **fields):
    model = stock_model(device, **fields)
    attune.patch(model)
    return model


def tokens(device="cpu", batch=3, length=7):
    return torch.randint(1, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(1)).to(device)


def padding(kind, device="cpu"):
    rows = {
        "left": ["1111111", "0001111", "0000001"],
        "right": ["1111111", "1111000", "1000000"],
        "holes": ["1011001", "0100110", "0000000"],
    }[kind]
    return torch.tensor([[int(bit) for bit in row] for row in rows], device=device)


def random_state(device="cpu", batch=3, requires_grad=False):
    parts = torch.randn(5, batch, WIDTH, LAYERS, generator=torch.Generator().manual_seed(2))
    parts[3] = parts[3].abs() + 0.5
    return [part.clone().to(device).requires_grad_(requires_grad) for part in parts]


def plain_sums(state):
    """A state without its arbitrary scale."""
    return [state[0], state[1], state[2] * state[4].exp(), state[3] * state[4].exp()]


def in_float64(tensor):
    return tensor.detach().to("cpu", torch.float64).requires_grad_()


def oracle(weights, ids, mask=None, state=None):
    """Logits and `plain_sums` of the final state, a token at a time. `weights` is a model or float64 tensors."""
    if isinstance(weights, torch.nn.Module):
        weights = {name: in_float64(tensor) for name, tensor in weights.state_dict().items()}
    ids, mask = ids.cpu(), torch.ones(ids.shape) if mask is None else mask.cpu()
    start = plain_sums([part.cpu().double() for part in state]) if state else torch.zeros(4, 1, 1, LAYERS).double()
    memory = [[part[..., layer] for part in start] for layer in range(LAYERS)]

    def norm(x, name):
        return functional.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"], 1e-12)

    def mixed(layer, name, now, before):
        share = weights[f"{layer}.time_mix_{name}"][0]
        return (share * now + (1 - share) * before) @ weights[f"{layer}.{name}.weight"].T

    logits = []
    for token, real in zip(ids.T, mask.T.bool()[..., None], strict=True):
        x = norm(weights["rwkv.embeddings.weight"][token], "rwkv.blocks.0.pre_ln")
        for layer, (last_y, last_z, top, bottom) in enumerate(memory):
            block = f"rwkv.blocks.{layer}"
            time, channel = f"{block}.attention", f"{block}.feed_forward"
            z = norm(x, f"{block}.ln1")
            k, v, r = (mixed(time, name, z, last_z) for name in ("key", "value", "receptance"))
            own = (k + weights[f"{time}.time_first"]).exp()
            x = x + (r.sigmoid() * (top + own * v) / (bottom + own)) @ weights[f"{time}.output.weight"].T
            y = norm(x, f"{block}.ln2")
            inner = mixed(channel, "key", y, last_y).relu() ** 2
            x = x + mixed(channel, "receptance", y, last_y).sigmoid() * (inner @ weights[f"{channel}.value.weight"].T)
            decay = (-weights[f"{time}.time_decay"].exp()).exp()
            new = (y, z, decay * top + k.exp() * v, decay * bottom + k.exp())
            memory[layer] = [torch.where(real, *pair) for pair in zip(new, memory[layer], strict=True)]
        logits.append(norm(x, "rwkv.ln_out") @ weights["head.weight"].T)
    return torch.stack(logits, dim=1), [torch.stack(part, dim=2) for part in zip(*memory, strict=True)]


def assert_near(actual, expected, tolerance=1e-4, name=""):
    assert actual is not None, name
    assert actual.shape == expected.shape, name
    actual, expected = (tensor.detach().cpu().double() for tensor in (actual, expected))
    assert (actual - expected).norm() <= tolerance * expected.norm(), name


def assert_same_bits(actual, expected):
    assert list(actual) == list(expected)
    assert [name for name in expected if not torch.equal(actual[name].cpu(), expected[name].cpu())] == []


def assert_gradients(model, run, ids, mask=None, state=None, final_state=False, tolerance=1e-4):
    """`run()` gives the model's logits and state. They, and every gradient of a loss on them, must be the oracle's."""
    weights = {name: in_float64(parameter) for name, parameter in model.named_parameters()}
    exact_state = state and [in_float64(part) for part in state]
    real = torch.ones(ids.shape, dtype=torch.bool) if mask is None else mask.cpu().bool()

    def results(logits, sums):
        parts = [logits.cpu()[real], *(part.cpu() for part in sums)]
        generator = torch.Generator().manual_seed(3)
        sum((part * torch.randn(part.shape, generator=generator)).sum() for part in parts).backward()
        return parts

    logits, final = run()
    actual = results(logits, plain_sums(final) if final_state else [])
    logits, sums = oracle(weights, ids, mask, exact_state)
    for index, pair in enumerate(zip(actual, results(logits, sums if final_state else []), strict=True)):
        assert_near(*pair, tolerance, f"result {index}")
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert_near(parameter.grad, weights[name].grad, tolerance, name)
    for index, part in enumerate(state or ()):
        if part.requires_grad:
            assert_near(part.grad, exact_state[index].grad, tolerance, f"state[{index}]")


def logits_and_state(model, *args, **kwargs):
    output = model(*args, **kwargs)
    return output.logits, output.state


@contextlib.contextmanager
def stock_fails(error, match=""):
    """The enclosed check must fail in this way, or else pass because transformers has repaired the fault."""
    try:
        yield
    except error as raised:
        if match not in str(raised):
            raise
    else:
        if transformers.__version__ in ("5.17.0", "5.27.1"):
            raise AssertionError("this version of transformers has the fault, yet the check did not show it")
        warnings.warn(f"transformers {transformers.__version__} no longer has this fault", stacklevel=3)


@contextlib.contextmanager
def wkv4_calls():
    """The backend requested by each call to `ops.wkv4`."""
    requested, wkv4 = [], attune.ops.wkv4

    def spy(*args, **options):
        requested.append(registry.requested_name(options["backend"]))
        return wkv4(*args, **options)

    with mock.patch.object(attune.ops, "wkv4", spy):
        yield requested


class Work(TorchDispatchMode):
    """Counts the operations that run, and the elements that they return."""

    operations = elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.operations += 1
        self.elements += sum(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result
