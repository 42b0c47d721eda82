"""Image decoding, done in one way for training and for prediction."""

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
    """Open an encoded image, and raise `UnreadableImageError` if the block cannot decode it."""
    try:
        yield Image.open(io.BytesIO(encoded), formats=_FORMATS)
    except UnidentifiedImageError:
        raise UnreadableImageError(f"not an image ({FORMAT_NAMES})") from None
    except Image.DecompressionBombError:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6
        raise UnreadableImageError(f"over the limit of {limit} million pixels") from None
    except _DECODE_ERRORS as error:
        raise UnreadableImageError(f"corrupt image ({error})") from None


def probe(encoded: bytes, side: int) -> tuple[tuple[int, int], int, Image.Image]:
    """Return an image's size as displayed, its EXIF orientation, and a coarse decoding of it.

    A JPEG is decoded at only `side` px. The whole file is still read, so an image that passes this
    also decodes.
    """
    with _opened(encoded) as image:
        tag = image.getexif().get(ExifTags.Base.Orientation, 1)
        orientation = tag if tag in range(1, 9) else 1
        swaps_sides = orientation > 4 and image.format != "TIFF"  # Pillow swaps a TIFF's itself
        size = image.size[::-1] if swaps_sides else image.size
        if drafted := image.draft("L", (side, side)):  # a draft's last row and column are partial
            image = image.resize((side, side), Image.Resampling.BILINEAR, drafted[1])
        return size, orientation, upright_rgb(image)


def upright_rgb(image: Image.Image) -> Image.Image:
    """Return the image as displayed: rotated by its EXIF tag, in 8-bit RGB."""
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # `exif_transpose` always copies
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
    """Decode an image file's bytes, as displayed and in RGB."""
    with _opened(encoded) as image:
        return upright_rgb(image)


def read_image(path: Path) -> Image.Image:
    """Read an image file, as displayed and in RGB."""
    try:
        return decode(path.read_bytes())
    except UnreadableImageError as error:
        raise UnreadableImageError(f"{path}: {error}") from None
    except OSError as error:
        raise UnreadableImageError(f"{path}: cannot be opened ({error.strerror})") from None
