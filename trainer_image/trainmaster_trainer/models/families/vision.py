"""Models that are trained on images too. The tower's features take the place of some tokens' embeddings."""

from typing import Any

import torch
from transformers import vision_utils

from trainmaster_trainer.models.families.multimodal import Multimodal


class Vision(Multimodal):
    """As SmolVLM, LLaVA and Mistral 3 have it."""

    sees_images = True
    attends_within_images = False  # an image's tokens also see those of it that follow
    has_grid_positions = False  # an image's tokens are placed by their row and column
    token_types: str | None = None  # the argument by which its own forward pass is told which tokens are an image's

    def tower_inputs(
        self, model: Any, pixels: dict[str, torch.Tensor], device: torch.device
    ) -> dict[str, torch.Tensor]:
        return {name: each.to(device, non_blocking=True) for name, each in pixels.items()}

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

    def tower_inputs(
        self, model: Any, pixels: dict[str, torch.Tensor], device: torch.device
    ) -> dict[str, torch.Tensor]:
        """The grid stays on the host. Otherwise each of the tower's blocks waits for the GPU, to read it."""
        tower, grid = model.base_model.visual, pixels["image_grid_thw"]
        merge = tower.spatial_merge_size
        made = {
            "pixel_values": pixels["pixel_values"],
            "position_ids": vision_utils.get_vision_position_ids(grid, merge),
        }
        if side := getattr(tower, "num_grid_per_side", None):
            made["interp_indices"], made["interp_weights"] = vision_utils.get_vision_interpolation_indices_and_weights(
                grid, side, tower.interpolation_mode, tower.interpolation_align_corners, merge
            )
        return super().tower_inputs(model, made, device) | {"image_grid_thw": grid}
