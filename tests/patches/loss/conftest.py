import pytest

from optimum.attune.backends.kernels import loss_chunks
from optimum.attune.backends.triton import loss as triton_loss


@pytest.fixture
def _small_chunks(monkeypatch):
    """Tiny problems take the route of large ones: several chunks, with the ignored tokens left out."""
    monkeypatch.setattr(loss_chunks, "_whole_is_cheaper", lambda *sizes: False)
    monkeypatch.setattr(loss_chunks, "_ROW_MULTIPLE", 1)
    monkeypatch.setattr(triton_loss, "READ_PAYS_FROM", 0)
    for backend in (loss_chunks.ChunkedLoss, triton_loss.TritonLoss):
        monkeypatch.setattr(backend, "rows_per_chunk", lambda self, vocabulary: 8)
