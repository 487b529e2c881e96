"""From an image's file to the RGB picture that a viewer would show."""

import base64
import io
import warnings

import numpy as np
from PIL import Image, ImageOps

MOST_PIXELS, MOST_BYTES = 1 << 27, 1 << 27
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")  # Pillow runs programs for others
_THUMBNAIL = (192, 192)


class BadImage(Exception):
    """Its text completes "the image ..."."""


def decode(content: bytes) -> Image.Image:
    too_large = BadImage(f"has more than {MOST_PIXELS:,} pixels. Scale it down")
    try:
        with warnings.catch_warnings(action="ignore"):  # of its own limit, and of odd metadata
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
            if image.width * image.height > MOST_PIXELS:
                raise too_large
            if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
                raise BadImage("has several pages. Save each as an image of its own")
            return _as_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError as error:
        raise too_large from error
    except Image.UnidentifiedImageError as error:
        raise BadImage("is no JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF. Save it as one of those") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BadImage(f"is broken ({str(error)[:200]}). Copy it again") from error


def _as_rgb(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip 16 bits to white, and show what lies under transparent pixels."""
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    elif image.mode == "F":
        raise BadImage("holds floats, whose range is not known. Save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def thumbnail_url(image: Image.Image) -> str:
    ImageOps.contain(image, _THUMBNAIL).save(content := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
