"""Whether a call may compute a prefix that its rows share only once, and which tokens those are."""

import math
import re
from typing import Any

import numpy as np
from torch import Tensor, nn

from ...families import family_of
from ...families.heads import is_causal
from ...runtime.batch import Batch
from ...runtime.sharing import first_occurrences, may_repeat
from ..calls import has_axes, passed_cache
from ..foreign import is_library_code
from ..state import State
from . import reasons
from .packed import position_numbers

_RANDOM = re.compile("drop|jitter|noise")
_LEAST_SHARE = 1 / 16  # A first token alone is not worth the copies around attention.
_UNREAD = ("input_ids", "attention_mask", "position_ids", "labels", "shift_labels")  # by the layers, or compared here
_IS_RANDOM = "prefixes"


def may_share(base: Any, state: State, inputs: dict[str, Any], batch: Batch, found: dict[Any, Any]) -> bool:
    """Whether the token ids are worth reading. `found` holds what is known of the model until it is edited."""
    ids, positions = inputs.get("input_ids"), inputs.get("position_ids")
    if ids is None or (len(ids) == 1 and positions is None) or not is_causal(base.config):
        return False
    if passed_cache(inputs) is not None or reasons.idle_reason(base, state, ids):
        return False
    if _IS_RANDOM not in found:
        found[_IS_RANDOM] = is_random(base)
    others = (it for name, it in inputs.items() if name not in _UNREAD and isinstance(it, Tensor))
    embedding = base.get_input_embeddings()
    if found[_IS_RANDOM]:
        reason = "dropout or noise is on"
    elif batch.built_masks is not None or has_axes(positions) or any(it.ndim > 1 for it in others):
        reason = "its tokens come with more than ids and positions"
    elif reasons.has_embedding_hooks(base) or not is_library_code(type(embedding).forward):
        reason = "its token embedding has a hook"
    else:
        return True
    state.counters.skipped("prefixes", reason)
    return False


def find_prefixes(base: Any, state: State, batch: Batch) -> None:
    """The device is idle meanwhile."""
    index = np.flatnonzero(batch.kept)
    ids, bounds = batch.ids.ravel()[index], np.unique(np.searchsorted(index, batch.bounds()))  # type: ignore[union-attr]
    least = max(1, math.ceil(len(index) * _LEAST_SHARE))
    if may_repeat(ids, bounds, least):
        traits = ids, position_numbers(family_of(base), batch)[index], batch.real.ravel()[index]
        sources = first_occurrences(np.stack(traits, 1).astype(np.int64), bounds)
        if (repeats := int(np.count_nonzero(sources != np.arange(len(index))))) >= least:
            batch.sources, batch.repeats = sources, repeats
            return
    state.counters.skipped("prefixes", "the rows share too few tokens")


def is_random(base: Any) -> bool:
    """Copies of a token would then differ. Trainers turn dropout off in the modules, and leave the config as it is."""
    modules = [it for it in base.modules() if it.training]
    if any(it.p for it in modules if isinstance(it, nn.Dropout)):
        return True
    has_own = any(type(it) is nn.Dropout and "lora" not in path for path, it in base.named_modules())
    places = [*map(vars, modules), *([vars(base.config)] if modules and not has_own else [])]
    return any(type(it) is float and it > 0 and _RANDOM.search(name) for place in places for name, it in place.items())
