"""The sequence-classification head."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import can_return_tuple

from .backbone import State
from .loading import RecurrentPreTrainedModel
from .outputs import ClassifierOutput, carried_over


class Classifier(RecurrentPreTrainedModel):
    accepts_loss_kwargs = False  # The loss is a mean over rows, so Trainer must divide it among accumulated steps.
    _fresh_head = ("score.weight",)
    _keys_to_ignore_on_load_unexpected = [r"^(lm_)?head\.weight$"]  # noqa: RUF012
    score: nn.Linear

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        state: State | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> ClassifierOutput:
        """Score each row at its last real token, found by the mask, or else by `config.pad_token_id`.

        Args:
            labels: `[B]` classes or, as `config.problem_type` says, values or `[B, num_labels]` flags.
        """
        inputs = {"inputs_embeds": inputs_embeds, "state": state}
        output = self.base_model(input_ids, attention_mask, return_dict=True, **inputs, **kwargs)
        real = attention_mask
        if real is None and input_ids is not None and self.config.pad_token_id is not None:
            real = input_ids != self.config.pad_token_id
        logits = self.score(_last_real(output.last_hidden_state, real))
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, pooled_logits=logits, config=self.config)
        return ClassifierOutput(loss=loss, logits=logits, **carried_over(output))


def _last_real(hidden: Tensor, real: Tensor | None) -> Tensor:
    if real is None:
        return hidden[:, -1]
    _, length, channels = hidden.shape
    positions = torch.arange(length, device=hidden.device) * real[:, -length:].to(hidden.device, torch.bool)
    return hidden.gather(1, positions.amax(1).view(-1, 1, 1).expand(-1, 1, channels)).squeeze(1)
