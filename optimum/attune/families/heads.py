"""Which positions of its base model's output each of transformers' heads reads."""

from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.models.auto import modeling_auto

from .table import family_of


class Reads(Enum):
    NEXT_TOKENS = auto()  # the position before each label
    TOKENS = auto()  # the position of each label
    LAST_TOKEN = auto()
    FIRST_TOKEN = auto()
    TARGETS = auto()  # an encoder-decoder's: its decoder's position of each label, and its encoder's real tokens
    REAL_TOKENS = auto()
    EVERYTHING = auto()


# By the end of the class's name. An encoder classifies a sequence by its first token.
_HEADS = {
    "ForCausalLM": Reads.NEXT_TOKENS,
    "ForConditionalGeneration": Reads.NEXT_TOKENS,
    "GenerationDecoder": Reads.NEXT_TOKENS,
    "LMHeadModel": Reads.NEXT_TOKENS,
    "ForMaskedLM": Reads.TOKENS,
    "ForPreTraining": Reads.TOKENS,
    "ForTokenClassification": Reads.TOKENS,
    "ForSequenceClassification": Reads.LAST_TOKEN,
    "ForMultipleChoice": Reads.FIRST_TOKEN,
    "ForNextSentencePrediction": Reads.FIRST_TOKEN,
    "ForQuestionAnswering": Reads.EVERYTHING,  # Its softmax runs over the positions.
    "DoubleHeadsModel": Reads.EVERYTHING,
}


def is_encoder(config: Any) -> bool:
    return config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or _is_listed_encoder(type(config))


@torch.compiler.assume_constant_result
def _is_listed_encoder(kind: type) -> bool:
    return family_of(kind).encoder


def is_causal(config: Any) -> bool:
    """Whether no token of this text model sees a later one, as it is configured now."""
    fields, model_type = vars(config), config.model_type  # Looking up a field that a config lacks is slow.
    if fields.get("use_bidirectional_attention") in (True, "all") or fields.get("is_causal") is False:
        return False
    if is_encoder(config):
        return bool(fields.get("is_decoder"))
    return model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or fields.get("use_cache") is not None


def reads_of(head: Any) -> Reads | None:
    """None for a class that does not have the `forward` of one of transformers' heads."""
    forward = type(head).forward
    for owner in type(head).__mro__:
        if owner.__module__.startswith("transformers.models.") and getattr(owner, "forward", None) is forward:
            if head.config.is_encoder_decoder:
                return Reads.TARGETS if owner.__name__.endswith(("ForConditionalGeneration", "MTModel")) else None
            if getattr(head, "z_loss_coefficient", 0):  # Bamba averages that loss over padding too.
                return Reads.EVERYTHING
            reads = next((it for end, it in _HEADS.items() if owner.__name__.endswith(end)), None)
            return Reads.FIRST_TOKEN if reads is Reads.LAST_TOKEN and is_encoder(head.config) else reads
    return None


class HeadCall(NamedTuple):
    """One call of a head, as its base model needs to know it."""

    reads: Reads
    inputs: dict[str, Any]
    pad_token_id: int | None
    doubt: str | None  # why other code than the stock head and loss may see the base model's output

    def for_stack(self, stack: Any) -> "HeadCall":
        """An encoder-decoder's, as one of its halves sees it. Only the decoder's cross-attention reads the encoder."""
        if self.reads is not Reads.TARGETS:
            return self
        is_decoder = getattr(stack, "is_decoder", None) or type(stack).__name__.endswith("Decoder")
        return self._replace(reads=Reads.TOKENS if is_decoder else Reads.REAL_TOKENS)

    def implied_mask(self, ids: Tensor | None) -> Tensor | None:
        """Targets come without a mask. Their padding is the run of unscored padding tokens that ends a row."""
        labels = self.inputs.get("labels")
        if self.reads is not Reads.TOKENS or self.pad_token_id is None or ids is None or not isinstance(labels, Tensor):
            return None
        if labels.shape != ids.shape:
            return None
        return ((ids != self.pad_token_id) | (labels.to(ids.device) != -100)).flip(1).cumsum(1).flip(1) > 0

    def selector(self) -> Tensor | None:
        """The `[B, T]` tensor whose values decide which positions are read."""
        if self.reads in (Reads.FIRST_TOKEN, Reads.REAL_TOKENS, Reads.EVERYTHING):
            return None
        if self.reads is Reads.LAST_TOKEN:
            return self.inputs.get("input_ids")
        labels, shifted = self.inputs.get("labels"), self.inputs.get("shift_labels")
        return shifted if self.reads is Reads.NEXT_TOKENS and shifted is not None and labels is not None else labels

    def leaves_scoring_to_caller(self) -> bool:
        return self.reads in (Reads.NEXT_TOKENS, Reads.TOKENS) and self.selector() is None and not self._last_kept()

    def positions(self, shape: tuple[int, int], selector: np.ndarray | None) -> np.ndarray:
        """Bool `[B, T]`: those that are read, given the values of `selector()`."""
        read = np.full(shape, self.reads is Reads.EVERYTHING)
        if self.reads is Reads.FIRST_TOKEN:
            read[:, 0] = True
        elif self.reads is Reads.LAST_TOKEN:
            # The head finds the end by the padding token, not by the mask, and the two may disagree.
            is_last = selector is None or self.pad_token_id is None
            ends = -1 if is_last else (np.arange(shape[1]) * (selector != self.pad_token_id)).argmax(1)
            read[np.arange(shape[0]), ends] = True
        elif selector is not None:
            read = selector != (self.inputs.get("ignore_index", -100) if self.reads is Reads.NEXT_TOKENS else -100)
            if self.reads is Reads.NEXT_TOKENS and self.inputs.get("shift_labels") is None:
                read = np.pad(read[:, 1:], ((0, 0), (0, 1)))
        elif self.reads is Reads.NEXT_TOKENS and (kept := self._last_kept()):
            read[:, -kept:] = True
        return read

    def _last_kept(self) -> int:
        """A few, as `generate` asks for. A trainer that asks for many scores them itself."""
        kept = self.inputs.get("logits_to_keep")
        return 1 if isinstance(kept, int) and kept == 1 else 0
