"""Replays a small encoder's inference on the padded batch, whose padding costs less than reading and packing it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...families.heads import is_causal, is_encoder
from ...runtime import graphs
from ...runtime.batch import Batch
from ...runtime.stack_graphs import StackCall
from ..calls import CONSTANTS
from ..state import State, Wrapper
from .packed import most_tokens
from .reasons import may_keep_padding, may_record
from .recorded import call_reason, condition_of, facts_of, variant_for

MOST_WORK = 2**37  # All layers' weights times the batch's size. Beyond it, padding costs more than packing.
SHORTEST = 16
QUICKER = "replaying the whole batch is quicker than packing it"


def replayed_batch(forward: Wrapper, base: Any, state: State, inputs: dict[str, Any], batch: Batch) -> Any:
    """The call's outputs, or why it replays nothing, or None if it may replay a packed row.

    With `skip_padding=True` its padding holds zeros.
    """
    ids, mask, config = inputs.get("input_ids"), inputs.get("attention_mask"), base.config
    if torch.is_grad_enabled() or base.training or ids is None or mask is None or not may_record(base, state, ids):
        return None
    if not is_encoder(config) or is_causal(config) or ((zeroes := bool(state.options.skip_padding)) and batch.head):
        return None
    facts = facts_of(base, batch, with_embedding=True)
    if not 0 < facts.weights * facts.layers * ids.numel() <= MOST_WORK or isinstance(facts.places, str):
        return None
    tensors = {"input_ids": ids} | {name: it for name, it in inputs.items() if isinstance(it, Tensor)}
    is_plain = all(it.shape == ids.shape and it.device == ids.device for it in tensors.values())
    if not is_plain or not may_keep_padding(base, state) or call_reason(base, inputs, batch):
        return None
    if isinstance(variant := variant_for(state, condition_of(base, ids.device, facts)), str):
        return variant
    constants, names = {name: it for name, it in inputs.items() if isinstance(it, CONSTANTS)}, tuple(tensors)
    as_tuple = constants.pop("return_dict", config.return_dict) is False

    def run(*given: Tensor) -> list[Tensor]:
        named, twin = dict(zip(names, given, strict=True)), Batch()
        real, twin.plans = named["attention_mask"].bool(), batch.plans
        named["attention_mask"] = twin.laid_out(real, real, None)  # type: ignore[assignment]
        outputs = forward(base, **constants | named, return_dict=True)
        if set(outputs) - {"last_hidden_state", "pooler_output"}:
            raise ValueError("it returns more than its last hidden state")
        variant.facts["outputs"] = type(outputs), tuple(outputs)
        hidden, *others = outputs.values()
        return [hidden.masked_fill(pad(~real[:, 1:], (1, 0))[..., None], 0) if zeroes else hidden, *others]

    (rows, length), given = ids.shape, list(tensors.values())
    room = graphs.rounded(rows, 2), max(length, min(graphs.rounded(max(length, SHORTEST), 4), most_tokens(base)))
    if room != (rows, length):
        given = [pad(it, (0, room[1] - length, 0, room[0] - rows)) for it in given]
    # All rows at once: in two halves they would need half the pool, but more time.
    call = StackCall(run, given, (), False, 0)
    found = variant.replay(call, (names, tuple(constants.items()), zeroes), state.counters.counts, False)
    if isinstance(found, str):
        return None
    state.counters.took("graphs")
    state.counters.skipped("padding", QUICKER)
    if room != (rows, length):
        found = [found[0][:rows, :length].contiguous(), *(it[:rows] for it in found[1:])]
    kind, fields = variant.facts["outputs"]
    return tuple(found) if as_tuple else kind(**dict(zip(fields, found, strict=True)))
