"""What the trainer needs to know of a model family. The defaults suit a causal language model."""

from typing import Any

import torch


class Family:
    auto_class = "AutoModelForCausalLM"
    is_encoder = False
    has_sentence_head = False

    def before_token_head(self, model: Any, hidden: torch.Tensor) -> torch.Tensor:
        """What lies between the last block and the output embeddings."""
        return hidden

    def class_logits(self, model: Any, hidden: torch.Tensor) -> torch.Tensor:
        """From the hidden state of the one token that stands for each example."""
        return model.score(hidden)
