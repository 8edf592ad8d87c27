"""`SentenceTransformer.encode` with real weights, on paragraphs of Python's manual."""

import importlib.util
import random
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch

from optimum import attune

from .base import MODEL_ROUNDS, Call, Case, Rival, Unavailable, require_close

MODEL, TEXTS = "sentence-transformers/all-MiniLM-L6-v2", 32


def rivals(device: torch.device) -> dict[str, Rival]:
    paragraphs = sorted({" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")})
    texts, first = random.Random(0).sample([it for it in paragraphs if len(it) > 80], TEXTS), []

    def encoder(options: dict[str, bool] | None) -> Call:
        if importlib.util.find_spec("sentence_transformers") is None:
            raise Unavailable("sentence-transformers is not installed")
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(MODEL, device=str(device))
        if options is not None:
            attune.patch(model, **options)
        return partial(model.encode, texts, convert_to_tensor=True)

    def verify(vectors: torch.Tensor) -> dict[str, Any]:
        first.append(vectors)
        return require_close([vectors], first[:1], 1e-4)

    ways = {"stock": None, "patched": {}, "patched, skip_padding": {"skip_padding": True}}
    return {name: Rival("peer" if it is None else "ours", partial(encoder, it), verify) for name, it in ways.items()}


CASES = (Case("model", f"encode all-MiniLM-L6-v2 B{TEXTS}", "cpu", rivals, timing={"min_rounds": MODEL_ROUNDS}),)
