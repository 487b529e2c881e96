"""The trials' images, and a tiny Gemma 3 tower for them."""

import base64
import io
import json
import random
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from trainmaster.api.base import Json

TOKENS = {"boi_token": "<start>", "image_token": "<pixels>", "eoi_token": "<stop>"}  # they follow the words
_SIDE, _FEATURES = 128, 16


def config(text: Json, words: int) -> Any:
    tower = {"hidden_size": 144, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower |= {"image_size": _SIDE, "patch_size": 16, "vision_use_head": False}
    ids: Json = {f"{name}_index": words + place for place, name in enumerate(TOKENS)}
    return transformers.Gemma3Config(text_config=text, vision_config=tower, mm_tokens_per_image=_FEATURES, **ids)


def _processor() -> Any:
    return transformers.Gemma3ImageProcessorPil(size={"height": _SIDE, "width": _SIDE})


def write_processor(folder: Path) -> None:
    _processor().save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_length": _FEATURES}))


def _picture(number: int) -> Image.Image:
    return Image.frombytes("RGB", (8, 8), random.Random(number).randbytes(3 * 8 * 8))


def url(number: int) -> str:
    _picture(number).save(content := io.BytesIO(), "png")
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"


def plain_inputs(model: Any, number: int, text: list[int]) -> Json:
    """For the picture, and then that text."""
    ids = model.config
    tokens = torch.tensor([[ids.boi_token_id, *[ids.image_token_id] * _FEATURES, ids.eoi_token_id, *text]])
    pixels = _processor()(_picture(number), return_tensors="pt")["pixel_values"]
    return {"input_ids": tokens, "token_type_ids": (tokens == ids.image_token_id).long(), "pixel_values": pixels}
