"""The chunked loss on a GPU: the matrix products are cuBLAS's, and one kernel does all between them."""

import torch
from torch import Tensor

from ... import devices
from ...kernels.loss_chunks import ChunkedLoss, Scoring

# Multiply-adds in one of the three products. From here they take over a millisecond, ten times the wait after a read.
READ_PAYS_FROM = 2**37


class TritonLoss(ChunkedLoss):
    def score_chunk(self, logits: Tensor, targets: Tensor, losses: Tensor, scoring: Scoring) -> None:
        from .kernel import score_rows

        score_rows(logits, targets, losses, scoring)

    def rows_per_chunk(self, vocabulary: int) -> int:
        """Each chunk reads and writes the weight's float32 gradient, which fewer rows' arithmetic would not hide."""
        return max(2048, 2**28 // vocabulary)

    def column_parts(self, vocabulary: int) -> list[slice]:
        """cuBLAS's fast kernels need a multiple of 8, and are five times as fast. RoBERTa has 50,265 tokens."""
        aligned = vocabulary - vocabulary % 8
        return [it for it in (slice(0, aligned), slice(aligned, vocabulary)) if it.start < it.stop]

    def read_pays(self, targets: Tensor, weight: Tensor) -> bool:
        return len(targets) * weight.numel() >= READ_PAYS_FROM and devices.can_read(targets)

    def add_product(self, total: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float) -> None:
        if total.is_cuda and left.dtype != total.dtype:
            torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, alpha=alpha, out=total)
        else:
            super().add_product(total, left, right, beta, alpha)
