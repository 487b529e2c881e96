"""Models that are trained on images too. The tower's features take the place of some tokens' embeddings."""

from typing import Any

import torch

from trainmaster_trainer.models.families.multimodal import Multimodal


class Vision(Multimodal):
    """As SmolVLM, LLaVA and Mistral 3 have it."""

    sees_images = True
    attends_within_images = False  # an image's tokens also see those of it that follow
    has_grid_positions = False  # an image's tokens are placed by their row and column
    token_types: str | None = None  # the argument by which its own forward pass is told which tokens are an image's

    def image_features(self, model: Any, pixels: dict[str, torch.Tensor]) -> torch.Tensor:
        """Of one image: (layers, tokens, width). The first is embedded, and each other is added after a block."""
        found = model.base_model.get_image_features(**pixels, return_dict=True)
        layers = [found.pooler_output, *(getattr(found, "deepstack_features", None) or ())]
        return torch.stack([torch.cat([part.flatten(0, -2) for part in layer]) for layer in layers])


class Gemma3(Vision):
    attends_within_images = True
    token_types = "token_type_ids"


class QwenVision(Vision):
    has_grid_positions = True
    token_types = "mm_token_type_ids"
