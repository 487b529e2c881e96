"""RoBERTa and its relatives, as classifiers."""

from typing import Any

import torch

from trainmaster_trainer.models.families.base import Family


class Roberta(Family):
    auto_class = "AutoModelForMaskedLM"
    is_encoder = True
    class_head = ("classifier",)

    def first_position(self, config: Any) -> int:
        """Its positions count on from the padding token's id."""
        return config.pad_token_id + 1

    def class_logits(self, model: Any, hidden: torch.Tensor) -> torch.Tensor:
        return model.classifier(hidden[:, None])
