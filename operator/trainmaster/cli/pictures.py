"""Draws a small picture in a terminal, with two pixels in each character."""

import base64
import io
from typing import Any

import typer

_SIZE = (48, 48)


def picture(data_url: str) -> str:
    from PIL import Image, ImageOps  # comes with the trainer, which has read the rows

    image = ImageOps.contain(Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2]))), _SIZE)

    def cell(x: int, y: int) -> str:
        upper: Any = image.getpixel((x, y))
        lower: Any = image.getpixel((x, min(y + 1, image.height - 1)))
        return typer.style("\u2580", fg=upper, bg=lower)

    return "\n".join("".join(cell(x, y) for x in range(image.width)) for y in range(0, image.height, 2))
