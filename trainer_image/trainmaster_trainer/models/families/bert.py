"""BERT, in its original post-norm form and in Megatron's pre-norm one."""

from typing import Any

import torch

from trainmaster_trainer.models.families.base import Family


class MegatronBert(Family):
    auto_class = "AutoModelForMaskedLM"
    is_encoder = True
    class_head = ("pooler", "classifier")

    def before_token_head(self, model: Any, hidden: torch.Tensor) -> torch.Tensor:
        return model.cls.predictions.transform(hidden)

    def class_logits(self, model: Any, hidden: torch.Tensor) -> torch.Tensor:
        return model.classifier(model.dropout(model.bert.pooler(hidden[:, None])))

    def sentence_order_logits(self, model: Any, hidden: torch.Tensor) -> torch.Tensor:
        return model.cls.seq_relationship(model.bert.pooler(hidden[:, None]))


class Bert(MegatronBert):
    auto_class = "AutoModelForPreTraining"
    has_sentence_head = True
