"""A model's own processor, for images. It resizes with Pillow, so that torchvision changes no result."""

import difflib
import functools
import importlib
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.utils import is_torchvision_available

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason

Pixels = dict[str, torch.Tensor]  # the arguments of the model's `get_image_features`
_OF_THE_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "text_replacement_offsets")


class ImageLayout(NamedTuple):
    """How an image of some size appears in a prompt."""

    text: str  # what takes the place of the template's image token
    tokens: int  # of those, the ones that stand for the image's features
    columns: int  # of those tokens, for a model whose positions follow the image's grid
    patches: int  # that the tower sees


def processor_class(model_type: str) -> Any:
    """Also where torchvision is missing, which transformers wants for video and for one function of Pixtral's."""
    name = PROCESSOR_MAPPING_NAMES[model_type]
    if name == "PixtralProcessor" and not is_torchvision_available():
        images = "transformers.models.pixtral.image_processing_{}pixtral"
        sys.modules.setdefault(images.format(""), importlib.import_module(images.format("pil_")))
    kind = getattr(importlib.import_module(f"transformers.{transformers._class_to_module[name]}"), name)

    class ForImages(kind):  # type: ignore[misc, valid-type]
        @classmethod
        def _resolve_subprocessors(cls, folder: Path, settings: Json, **_: Any) -> tuple[Json, Json]:
            parts = {"image_processor": transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")}
            parts["tokenizer"] = transformers.AutoTokenizer.from_pretrained(folder)
            return settings | {name: parts.get(name) for name in cls.get_attributes()}, {}

        def check_argument_for_proper_class(self, *_: Any) -> None:
            pass

    return ForImages


class ImageProcessor:
    def __init__(self, folder: Path, config: Any, overrides: Json) -> None:
        """Nothing is loaded until a row has an image."""
        self._folder, self._config, self.overrides = folder, config, overrides
        self.token_id: int = config.image_token_id
        self.layout = functools.lru_cache(maxsize=4096)(self._layout)

    @functools.cached_property
    def _processor(self) -> Any:
        try:
            processor = processor_class(self._config.model_type).from_pretrained(self._folder)
        except (OSError, ValueError, TypeError, AttributeError, ImportError) as error:
            raise Failure(
                Reason.UNSUPPORTED_MODEL,
                f"spec.model.source: the rows have images, and its processor cannot be loaded ({str(error)[:300]}). "
                "Copy the model with its preprocessor_config.json.",
            ) from error
        settings = processor.image_processor.to_dict()
        known = {*settings, *processor.image_processor.valid_kwargs.__annotations__}
        for key in self.overrides.keys() - known:
            close = " or ".join(difflib.get_close_matches(key, known, n=2, cutoff=0))
            raise Failure(
                Reason.INVALID_SPEC, f"spec.model.imageProcessor.{key}: it has no such setting. Is it {close}?"
            )
        if self.overrides:
            processor.image_processor = type(processor.image_processor).from_dict(settings | self.overrides)
        return processor

    @property
    def token(self) -> str:
        """What a chat template writes for an image."""
        return self._processor.image_token

    @property
    def in_plain_text(self) -> str:
        """The same where there is no template."""
        before, after = (getattr(self._processor, f"vision_{side}_token", "") for side in ("start", "end"))
        return before + self.token + after

    def _process(self, images: list[Image.Image]) -> Any:
        options = {"return_tensors": "pt", "add_special_tokens": False, "return_text_replacement_offsets": True}
        return self._processor(images=[images], text=[self.token * len(images)], **options)

    def pixels(self, *images: Image.Image) -> Pixels:
        found = self._process(list(images))
        return {name: value for name, value in found.items() if name not in _OF_THE_TEXT and torch.is_tensor(value)}

    def _layout(self, width: int, height: int) -> ImageLayout:
        found, vision = self._process([Image.new("RGB", (width, height), "white")]), self._config.vision_config
        grid = found.get("image_grid_thw")
        return ImageLayout(
            found["text_replacement_offsets"][0][0]["replacement"],
            int((found["input_ids"] == self.token_id).sum()),
            0 if grid is None else int(grid[0, 2]) // vision.spatial_merge_size,
            found["pixel_values"].numel() // (3 * vision.patch_size**2 * getattr(vision, "temporal_patch_size", 1)),
        )
