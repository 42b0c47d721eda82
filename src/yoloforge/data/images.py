"""Decoding images and fitting them to a model's input: one way, for training and for prediction."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from yoloforge.errors import DatasetError

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
)
FORMAT_NAMES = "JPEG, PNG, BMP, TIFF, WebP or AVIF"
FILL = 114
"""The grey that pads images, and that shows where they are transparent."""

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "AVIF")
_WHITES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
"""A 16-bit file often holds a sensor's 12 bits, so white is the least of these that fits."""
_DECODE_ERRORS = (EOFError, OSError, RuntimeError, SyntaxError, TypeError, ValueError, struct.error)

# Pillow warns of odd metadata, and of images that are large but within its limit.
warnings.filterwarnings("ignore", module=r"PIL\.")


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


@dataclass(frozen=True)
class Letterbox:
    """An image of `size`, scaled to fit an input and centred in it. Both are width and height."""

    size: tuple[int, int]
    input_size: tuple[int, int]

    @classmethod
    def square(cls, size: tuple[int, int], side: int) -> "Letterbox":
        return cls(size, (side, side))

    @cached_property
    def window(self) -> tuple[int, int, int, int]:
        """The box that the image fills in the input."""
        room, own = min(zip(self.input_size, self.size, strict=True), key=lambda p: p[0] / p[1])
        width, height = (max(1, round(side * room / own)) for side in self.size)
        left, top = (self.input_size[0] - width) // 2, (self.input_size[1] - height) // 2
        return left, top, left + width, top + height

    def pixels(self, image: Image.Image) -> NDArray[np.uint8]:
        """[y, x, 3]"""
        left, top, right, bottom = self.window
        padded = np.full((*self.input_size[::-1], 3), FILL, np.uint8)
        # Averaging whole blocks of pixels first is several times quicker than the filter alone.
        size = right - left, bottom - top
        resized = image.resize(size, Image.Resampling.BILINEAR, reducing_gap=1)
        padded[top:bottom, left:right] = np.asarray(resized)
        return padded

    def to_input(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        scale, offset = self._transform()
        return boxes * scale + offset

    def to_original(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        scale, offset = self._transform()
        return ((boxes - offset) / scale).clip(0, np.array(self.size * 2, np.float32))

    def _transform(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        left, top, right, bottom = self.window
        scale = ((right - left) / self.size[0], (bottom - top) / self.size[1])
        return np.array(scale * 2, np.float32), np.array((left, top) * 2, np.float32)
