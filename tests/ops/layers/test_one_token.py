"""The kernels of a decoding step, against the references."""

import copy

import pytest
import torch
import transformers

from optimum import attune
from optimum.attune.backends import registry
from optimum.attune.backends.base import RotaryStyle, Sampling
from optimum.attune.ops._sample import probabilities, sample
from tests.patches.decoding.pairs import assert_generates_alike, prompt
from tests.patches.decoding.simulated import counted_graphs
from tests.patches.tiny import relative_error, tiny_model

pytest.importorskip("triton")

# Heads, key heads, head size, slots, each row's length, the tables' width and their style, and a soft cap.
ATTENTION = {
    "grouped": (6, 2, 16, 40, [0, 17, 39], 16, RotaryStyle(), None),
    "wrapped": (2, 2, 24, 20, [19, 20, 47], 6, RotaryStyle(True, "pairs"), 3.0),
    "shared out": (2, 1, 16, 1030, [35], 8, RotaryStyle(False, "first half"), None),
    "long": (2, 1, 16, 1030, [1029], 0, RotaryStyle(), None),
}


@pytest.mark.parametrize("case", ATTENTION)
def test_cached_attention(case, device):
    heads, kv_heads, dim, slots, lengths, width, style, softcap = ATTENTION[case]
    rows, lengths = len(lengths), torch.tensor(lengths, device=device)
    sizes = [(rows, it, 1, dim) for it in (heads, kv_heads, kv_heads)] + [(rows, kv_heads, slots, dim)] * 2
    tensors = [torch.randn(it, device=device) for it in sizes]
    tables = [torch.randn(rows, 1, width, device=device) if width else None for _ in range(2)]
    wide = [None if it is None else it.double() for it in (*tensors, *tables)]
    unread = (torch.arange(slots, device=device) > lengths[:, None])[:, None, :, None]
    for it in tensors[3:]:
        it.masked_fill_(unread, torch.nan)
    options = {"scale": 0.3, "softcap": softcap, "style": style}
    out = registry.named("triton").cached_attention(*tensors, lengths, *tables, **options)
    assert relative_error(out, registry.REFERENCE.cached_attention(*wide[:5], lengths, *wide[5:], **options)) < 1e-5
    for ours, theirs in zip(tensors[3:], wide[3:5], strict=True):
        assert relative_error(ours.masked_fill(unread, 0), theirs.masked_fill(unread, 0)) < 1e-6


@pytest.mark.parametrize(
    ("family", "rows", "launches"),
    [
        ("llama", 1, 5),
        ("qwen2", 1, 5),
        ("llama", 3, 4),
        ("phi3", 1, 5),
        ("starcoder2", 1, 5),
        ("gemma2", 1, 7),
        ("olmo2", 1, 9),
    ],
)
def test_a_layer_takes_few_launches(family, rows, launches, device, monkeypatch):
    """Those of our own kernels. Several rows leave the products to torch."""
    from optimum.attune.backends.triton import launching
    from optimum.attune.backends.triton.decoding import attention

    sizes = {"num_hidden_layers": 1, "intermediate_size": 40, "hidden_size": 48, "head_dim": 12}
    kinds = {"layer_types": ["full_attention"]} if family in ("qwen2", "gemma2") else {}
    stock = tiny_model(family, "eager", **sizes, **kinds).to(device)
    names, launch = [], launching.Launcher.__call__
    monkeypatch.setattr(attention, "SHORTEST_SHARE", 1024)
    monkeypatch.setattr(launching.Launcher, "__call__", lambda it, *rest: names.append(it) or launch(it, *rest))
    per_step = []

    def run_again(step, *unused):
        """The interpreter's launches cannot be recorded."""
        return lambda: (names.clear(), step(), per_step.append(len(names)))

    with counted_graphs(device, run_again) as counts:
        attune.patch(model := copy.deepcopy(stock), "triton")
        assert_generates_alike(stock, model, prompt(model, rows=rows), max_new_tokens=5)
    assert counts.replays == 3
    if device.type == "cpu":  # The final norm is one more, unless it is torch's own.
        assert set(per_step) == {launches + (family != "starcoder2")}


SAMPLING = [Sampling(), Sampling(0.7, top_p=0.6), Sampling(1.5, top_k=6, top_p=0.8), Sampling(min_p=0.3)]


def _scores(vocabulary):
    """With ties, at the filters' edges too."""
    return (torch.randn(1, vocabulary, generator=torch.Generator().manual_seed(3)) * 4).round() / 4


@pytest.mark.parametrize("sampling", SAMPLING)
def test_the_reference_has_transformers_distribution(sampling):
    warpers = transformers.LogitsProcessorList([transformers.TemperatureLogitsWarper(sampling.temperature)])
    warpers += [transformers.TopKLogitsWarper(sampling.top_k)] if sampling.top_k else []
    warpers += [transformers.TopPLogitsWarper(sampling.top_p), transformers.MinPLogitsWarper(sampling.min_p)]
    expected = warpers(None, _scores(40).double()).softmax(1)
    torch.testing.assert_close(probabilities(_scores(40), sampling).sort().values, expected.sort().values)


def _deviation(tokens, shares):
    """Pearson's statistic, in standard deviations from its mean."""
    counts, expected = tokens.bincount(minlength=len(shares)).cpu(), shares * len(tokens)
    if counts[shares == 0].any():
        return torch.inf
    is_common = expected >= 3
    counts, expected = (torch.cat([it[is_common], it[~is_common].sum()[None]]) for it in (counts, expected))
    counts, expected = counts[expected > 0], expected[expected > 0]
    return (((counts - expected) ** 2 / expected).sum() - len(counts) + 1) / (2 * len(counts)) ** 0.5


@pytest.mark.parametrize("sampling", [SAMPLING[2], *(pytest.param(it, marks=pytest.mark.gpu) for it in SAMPLING)])
def test_draws_follow_the_distribution_and_no_other(sampling, device):
    draws, vocabulary = (20_000, 20_011) if device.type == "cuda" else (50, 20)
    scores = _scores(vocabulary)
    tokens = sample(scores.to(device).expand(draws, -1), sampling, "triton")
    assert _deviation(tokens, probabilities(scores, sampling)[0]) < 4
    other = Sampling(0.4) if sampling == Sampling() else Sampling(sampling.temperature * 2)
    assert _deviation(tokens, probabilities(scores, other)[0]) > 4


def test_a_row_that_is_no_distribution_is_marked(device):
    scores = torch.zeros(4, 20, device=device)
    scores[0, 3], scores[1, 5], scores[2], scores[3, :-1] = torch.nan, torch.inf, -torch.inf, -torch.inf
    for backend in ("triton", "reference"):
        assert sample(scores, Sampling(top_p=0.5), backend).tolist() == [-1, -1, -1, 19]
