"""Decoding through HPU graphs, and what travels to the host for each token."""

import pytest
import torch

from optimum import attune
from tests.hpu_sim.log import logged
from tests.hpu_sim.tensors import IS_LAZY
from tests.matrix.models import expected_and_patched, moved, prompts
from tests.patches.tiny import VOCABULARY, relative_error

lazy_only = pytest.mark.skipif(not IS_LAZY, reason="HPU graphs need lazy mode")


def generated(expected, model, count, **options):
    """The log of a call that gives the CPU's tokens and logits."""
    options = prompts(expected) | {"max_new_tokens": count, "min_new_tokens": count} | options
    options |= {"return_dict_in_generate": True, "output_logits": True}
    torch.manual_seed(0)
    theirs, on_card = expected.generate(**options), moved(options, "hpu")
    torch.manual_seed(0)
    with logged() as log:
        ours = model.generate(**on_card)
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    assert relative_error(torch.stack(ours.logits).cpu(), torch.stack(theirs.logits)) < 1e-4
    return log


@lazy_only
def test_two_hundred_tokens_take_one_graph_and_the_next_call_none():
    expected, model = expected_and_patched("Llama", "hpu", max_position_embeddings=256)
    log = generated(expected, model, 200, do_sample=True)
    assert (log.events.count("capture"), attune.stats(model).paths["decoding"].taken) == (1, 197)
    # The bridge compiles these too: the prompt, two ordinary steps, the recorded one, and the head after each kind.
    assert len([graph for graph in log.graphs() if any("mm" in name for name, _ in graph)]) <= 8
    again = generated(expected, model, 170)
    assert (again.events.count("capture"), again.events.count("replay")) == (0, 169)


@lazy_only
@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in ("GPT-2", "mistral", "gemma3_text", "Whisper", "RWKV-4", "RWKV-6", "GSA", "phi3")]
    + [("Llama", {"num_beams": 2})],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_other_models_and_beams_are_replayed(name, options):
    expected, model = expected_and_patched(name, "hpu")
    log = generated(expected, model, 6, **options)
    assert (log.events.count("capture"), attune.stats(model).paths["decoding"].taken) == (1, 3)


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3}],
    ids=["greedy", "sampled"],
)
def test_tokens_are_chosen_on_the_card_in_shapes_that_repeat(options):
    expected, model = expected_and_patched("Llama", "hpu")
    _, first, second = (generated(expected, model, count, **options) for count in (5, 4, 9))
    assert max(first.fetched, second.fetched) < 3 * VOCABULARY  # The logits of the three rows would be that many.
    assert second.shapes <= first.shapes


@pytest.mark.parametrize("why", ["a hook", "switched off"])
def test_steps_that_are_not_replayed_keep_their_shapes(why):
    expected, model = expected_and_patched("Llama", "hpu")
    if why == "a hook":
        model.model.layers[0].register_forward_hook(lambda *arguments: None)
    attune.patch(model, graph_decoding=None if why == "a hook" else False)
    first, second = (generated(expected, model, count) for count in (4, 7))
    assert "capture" not in first.events + second.events
    assert second.shapes <= first.shapes


def test_a_streamer_gets_each_token():
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    streams = []
    for model in expected_and_patched("Llama", "hpu"):
        streams.append(Streamer())
        model.generate(torch.arange(3, 9)[None].to(model.device), max_new_tokens=5, streamer=streams[-1])
    assert streams[0] == streams[1]
    assert streams[1][-1] == "end"
