"""What the engine and the export need of an adapter."""

from collections.abc import Callable, Container
from pathlib import Path
from typing import Any, Protocol

import torch

from trainmaster_trainer.models.weights import InitialWeights

Tensors = dict[str, torch.Tensor]
# The name of a model's submodule that turns tokens, virtual ones among them, into its input.
PROMPTS = "virtual_prompts"


def plain_name(name: str) -> str:
    """The name that a frozen tensor had before its layer was wrapped."""
    return name.replace(".base_layer", "")


class Adapter(Protocol):
    folders: tuple[str, ...]  # of the output, that `write` fills
    quantized: Container[str]  # frozen parameters, by their plain names, that `first_value` gives too
    needs_text_settings: bool  # whether its folder gets the tokenizer and the generation settings

    def check_base(self, weights: InitialWeights, warn: Callable[[str], None]) -> None: ...

    def attach(self, model: Any) -> None:
        """Adds trainable parameters to a frozen model on the meta device."""

    def first_value(self, name: str, shape: torch.Size, weights: InitialWeights) -> torch.Tensor: ...

    def merged(self, tensors: Tensors) -> Tensors:
        """Turns the tensors of whole layers into the plain model's."""

    def write(self, name: str, folder: Path, trained: Tensors) -> None: ...
