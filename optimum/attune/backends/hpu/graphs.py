"""HPU graphs, which only lazy mode has."""

from collections.abc import Callable
from typing import Any

import torch


def record(step: Callable[[], object], mark_step: Callable[[], None]) -> Callable[[], None]:
    """Unlike a CUDA capture, this also runs the step. The graph is freed with the function that replays it.

    The bridge's `wrap_in_hpu_graph` would keep a graph for good for each new mask or cache object.
    """
    hpu: Any = torch.hpu  # type: ignore[attr-defined]
    graph = hpu.HPUGraph()
    mark_step()  # Work that is still pending would become part of the graph.
    with hpu.graph(graph):
        step()

    def replay() -> None:
        mark_step()  # Its inputs are written by pending work.
        graph.replay()

    return replay
