"""A pretrained language model, encoder or classifier on real text, stock against patched."""


class BenchError(ValueError):
    """The model, the text or the sizes cannot be measured. The message says why."""
