import copy
import itertools
import operator

import pytest
import torch
import transformers
from transformers import masking_utils as masks

from optimum import attune
from optimum.attune.backends import devices
from optimum.attune.patches.attention.mask_builder import build_mask
from optimum.attune.runtime.mask import Mask
from optimum.attune.runtime.mask_rule import read_rule
from tests.sweep.models import build

DOCUMENTS = torch.tensor([[0, 0, 0, 1, 2, 2], [0, 0, 0, 0, 0, 1]])
CAUSAL = masks.causal_mask_function
UNDERSTOOD = {
    "causal": CAUSAL,
    "bidirectional": masks.bidirectional_mask_function,
    "sliding": masks.sliding_window_causal_mask_function(3),
    "sliding both ways": masks.sliding_window_bidirectional_mask_function(2),
}
NOT_UNDERSTOOD = {
    "chunked": masks.chunked_causal_mask_function(4, torch.tensor([0, 1])),
    "or": masks.or_masks(CAUSAL, lambda b, h, q, k: k < 2),
    "a window with no limit ahead": masks.sliding_window_overlay(3),
    "two windows": masks.and_masks(UNDERSTOOD["sliding"], masks.sliding_window_overlay(2)),
    "shifted": masks.add_offsets_to_mask_function(CAUSAL, 1, 0),
    "lagging": lambda b, h, q, k: k <= q - 1,
    "strict": lambda b, h, q, k: k < q,
    "reversed": lambda b, h, q, k: q <= k,
    "ordered by a table": lambda b, h, q, k: torch.arange(24).view(2, 12).flip(1)[b, k] <= q,
    "torch functions": lambda b, h, q, k: torch.le(k, q),
}
# (queries, keys, query offset, key offset): no cache, dynamic, sliding, and static caches with empty slots
GEOMETRIES = [
    (6, 6, 0, 0),
    (1, 6, 5, 0),
    (2, 7, 5, 0),
    (1, 3, 7, 5),
    (3, 5, 7, 5),
    (4, 9, 0, 0),
    (2, 9, 4, 0),
    (1, 9, 4, 0),
]


def as_tensor(mask):
    return mask.as_tensor() if isinstance(mask, Mask) else mask


@pytest.mark.parametrize("name", [*UNDERSTOOD, *NOT_UNDERSTOOD])
def test_every_mask_equals_the_eager_one(name):
    function = {**UNDERSTOOD, **NOT_UNDERSTOOD}[name]
    assert (read_rule(function) is not None) == (name in UNDERSTOOD)
    for geometry, offset_type, padded in itertools.product(GEOMETRIES, (int, torch.tensor), (False, True)):
        q_len, k_len, q_offset, k_offset = geometry
        padding = torch.rand(2, q_offset + q_len) > 0.3 if padded else None
        arguments = (2, q_len, k_len, offset_type(q_offset), k_offset, function, padding)
        ours = build_mask(*arguments)
        assert torch.equal(as_tensor(ours), masks.eager_mask(*arguments)), geometry
        if q_len == 1 or name in ("causal", "bidirectional", "sliding"):
            assert isinstance(ours, Mask), geometry


@pytest.mark.parametrize("name", UNDERSTOOD)
@pytest.mark.parametrize("compiled", [False, True])
def test_packed_documents_become_boundaries(name, compiled):
    def arguments(documents):
        return 2, 6, 6, 0, 0, masks.and_masks(UNDERSTOOD[name], masks.packed_sequence_mask_function(documents))

    def build(documents):
        return build_mask(*arguments(documents))

    torch.compiler.reset()
    mask = (torch.compile(build, fullgraph=True, backend="eager") if compiled else build)(DOCUMENTS)
    assert mask.cu_seqlens.tolist() == [0, 3, 4, 6, 11, 12]
    assert torch.equal(mask.as_tensor(), masks.eager_mask(*arguments(DOCUMENTS)))


def test_a_static_cache_that_moves_on_does_not_change_the_mask():
    offset = torch.tensor(2)
    mask, expected = build_mask(1, 1, 8, offset), masks.eager_mask(1, 1, 8, offset)
    offset.add_(1)
    assert torch.equal(mask.as_tensor(), expected)


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: torch.ones(6) + mask,
        lambda mask: mask + 1,
        lambda mask: 1.0 - mask,
        lambda mask: mask == 0,
        lambda mask: mask[:, 0, -2:],
        lambda mask: mask.bool(),
        lambda mask: mask.to(torch.float64),
        lambda mask: torch.cat([mask, mask], dim=-1),
        lambda mask: torch.ones(mask.size()).add(other=mask),
        lambda mask: operator.iadd(torch.ones(mask.shape), mask),
    ],
)
def test_a_model_that_touches_the_mask_finds_the_eager_tensor(use):
    assert torch.equal(use(build_mask(2, 6, 6)), use(masks.eager_mask(2, 6, 6)))


def test_a_model_that_asks_whether_its_mask_is_a_tensor_is_given_one():
    assert isinstance(build_mask(2, 6, 6, config=transformers.LlamaConfig()), Mask)
    assert isinstance(build_mask(2, 6, 6, config=transformers.CTRLModel.config_class()), torch.Tensor)


def test_boundaries_need_no_read_where_none_is_possible(monkeypatch):
    monkeypatch.setattr(devices, "can_read", lambda tensor: False)
    mask = build_mask(2, 6, 6, 0, 0, masks.and_masks(CAUSAL, masks.packed_sequence_mask_function(DOCUMENTS)))
    assert mask.cu_seqlens.tolist() == [0, 3, 4, 6, 11] + [12] * 8


def test_only_writing_gives_up_the_structure():
    mask = build_mask(2, 6, 6)
    assert not hasattr(mask, "keys")
    assert mask.to("cpu") is mask
    assert mask.built is None
    view = mask[:, :, 0]
    assert not mask.may_be_edited()
    view.zero_()
    assert mask.may_be_edited()


def test_moving_to_another_device_keeps_the_structure():
    moved = build_mask(1, 3, 3, attention_mask=torch.tensor([[False, True, True]])).to("meta", non_blocking=True)
    assert moved.causal
    assert moved.key_mask.is_meta


@pytest.mark.parametrize("family", ["bart", "t5", "bert"])
@pytest.mark.parametrize("length", [1, 3])
def test_a_mask_that_hides_nothing_may_be_longer_than_the_keys(family, length):
    stock = build(family).eval()
    attune.patch(patched := copy.deepcopy(stock))
    ids, mask = torch.arange(3, 3 + 2 * length).view(2, length), torch.ones(2, length + 1, dtype=torch.long)
    stacks = [it.get_encoder() if it.config.is_encoder_decoder else it.base_model for it in (patched, stock)]
    torch.testing.assert_close(*(it(ids, attention_mask=mask)[0] for it in stacks), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("negative", [None, torch.tensor([[5, 6, 7], [8, 9, 10]])])
def test_guidance_of_an_encoder_decoder(negative):
    stock = build("bart").eval()
    attune.patch(patched := copy.deepcopy(stock))
    options = {"guidance_scale": 1.5, "negative_prompt_ids": negative, "max_new_tokens": 7, "forced_eos_token_id": None}
    options |= {"eos_token_id": None, "return_dict_in_generate": True, "output_scores": True}
    scores = [it.generate(torch.arange(3, 13).view(2, 5), **options).scores for it in (patched, stock)]
    torch.testing.assert_close(*scores, rtol=1e-4, atol=1e-4)
