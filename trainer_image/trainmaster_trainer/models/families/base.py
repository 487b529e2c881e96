"""What the trainer needs to know of a model family. The defaults suit a causal language model."""

from typing import Any

import torch


class Family:
    auto_class = "AutoModelForCausalLM"
    is_encoder = False
    has_sentence_head = False
    sees_images = False
    class_head: tuple[str, ...] = ("score",)  # the modules that a classifier has besides the base model
    reads_weights_of: tuple[str, ...] = ()  # linear layers that it does not call, so that no adapter can wrap them

    def towers(self, model: Any) -> list[str]:
        """The modules that serve other inputs than text, and a bare encoder's pooler, which no embedding uses."""
        return ["pooler"] if self.is_encoder and getattr(model, "pooler", None) else []

    def first_position(self, config: Any) -> int:
        return 0

    def before_token_head(self, model: Any, hidden: torch.Tensor) -> torch.Tensor:
        """What lies between the last block and the output embeddings."""
        return hidden

    def class_logits(self, model: Any, hidden: torch.Tensor) -> torch.Tensor:
        """From the hidden state of the one token that stands for each example."""
        return model.score(hidden)

    def sentence_order_logits(self, model: Any, hidden: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError
