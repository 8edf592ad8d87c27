"""Rotary embeddings whose frequencies change with the length. They read it on the host, which a recording cannot."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from torch import nn


def length_limit(decoder: nn.Module) -> float:
    """Up to this many positions the frequencies stay as the prompt left them."""
    limits = [math.inf]
    for rotary in decoder.children():
        for layer_type, kind in _varying_types(rotary).items():
            parameters: Any = rotary.config.rope_parameters  # type: ignore[union-attr]
            if kind == "longrope":
                limits.append(parameters.get(layer_type, parameters)["original_max_position_embeddings"])
            else:  # At the limit itself, frequencies that an earlier call has stretched are not reset.
                limits.append(vars(rotary)["original_max_seq_len"] - 1)
    return min(limits)


@contextlib.contextmanager
def fixed_frequencies(decoder: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for fields in map(vars, filter(_varying_types, decoder.children())):
            undo.callback(fields.update, rope_type=(kinds := fields["rope_type"]))
            fields["rope_type"] = dict.fromkeys(kinds, "default") if isinstance(kinds, dict) else "default"
        yield


def _varying_types(module: nn.Module) -> dict[str | None, str]:
    kinds = vars(module).get("rope_type", "default")
    by_layer_type = kinds if isinstance(kinds, dict) else {None: kinds}
    return {name: kind for name, kind in by_layer_type.items() if "dynamic" in kind or kind == "longrope"}
