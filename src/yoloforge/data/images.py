"""Decoding images: one way, for training and for prediction."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from yoloforge.errors import DatasetError
from yoloforge.structures.window import FILL

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
)
FORMAT_NAMES = "JPEG, PNG, BMP, TIFF, WebP or AVIF"
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "AVIF")
_WHITES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
"""A 16-bit file often holds a sensor's 12 bits, so white is the least of these that fits."""
_DECODE_ERRORS = (EOFError, OSError, RuntimeError, SyntaxError, TypeError, ValueError, struct.error)


class UnreadableImageError(DatasetError):
    """The bytes are not a whole image."""


@contextmanager
def _opened(encoded: bytes) -> Iterator[Image.Image]:
    try:
        yield Image.open(io.BytesIO(encoded), formats=_FORMATS)
    except UnidentifiedImageError:
        raise UnreadableImageError(f"not an image ({FORMAT_NAMES})") from None
    except Image.DecompressionBombError:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6
        raise UnreadableImageError(f"over the limit of {limit} million pixels") from None
    except _DECODE_ERRORS as error:
        raise UnreadableImageError(f"corrupt image ({error})") from None


def glance(encoded: bytes, side: int) -> tuple[tuple[int, int], int, Image.Image]:
    """Its size as displayed, its EXIF orientation, and the image, for which `side` px will do.

    The whole file is still read, so an image that passes this also decodes.
    """
    with _opened(encoded) as image:
        tag = image.getexif().get(ExifTags.Base.Orientation, 1)
        orientation = tag if tag in range(1, 9) else 1
        is_turned = orientation > 4 and image.format != "TIFF"  # whose size Pillow has swapped
        size = image.size[::-1] if is_turned else image.size
        if drafted := image.draft("L", (side, side)):  # whose last row and column are partial
            image = image.resize((side, side), Image.Resampling.BILINEAR, drafted[1])
        return size, orientation, upright_rgb(image)


def upright_rgb(image: Image.Image) -> Image.Image:
    """The image as displayed: rotated by its EXIF tag, in 8-bit RGB."""
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # or it would be copied for nothing
        image = ImageOps.exif_transpose(image)
    image.load()
    if image.mode.startswith(("I", "F")):  # Pillow would clip deep values, not scale them
        values = np.nan_to_num(np.asarray(image, np.float32)).clip(0)
        white = next((white for white in _WHITES if values.max() <= white), values.max())
        image = Image.fromarray((values / white * 255).round().astype(np.uint8))
    elif image.has_transparency_data:
        behind = Image.new("RGBA", image.size, (FILL, FILL, FILL))
        image = Image.alpha_composite(behind, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def decode(encoded: bytes) -> Image.Image:
    with _opened(encoded) as image:
        return upright_rgb(image)


def read_image(path: Path) -> Image.Image:
    try:
        return decode(path.read_bytes())
    except UnreadableImageError as error:
        raise UnreadableImageError(f"{path}: {error}") from None
    except OSError as error:
        raise UnreadableImageError(f"{path}: cannot be opened ({error.strerror})") from None
