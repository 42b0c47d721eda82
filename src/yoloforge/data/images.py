"""Decoding images and fitting them to a model's input: one way, for training and for prediction."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from yoloforge.errors import DatasetError

IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
FILL = 114
"""The grey that pads images."""

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP")
_WHITES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
"""A 16-bit file often holds a sensor's 12 bits, so white is the least of these that fits."""
_DECODE_ERRORS = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)


class UnreadableImageError(DatasetError):
    """The bytes are not a whole image."""


def _load(encoded: bytes, *, coarse: bool) -> tuple[Image.Image, tuple[int, int]]:
    """The image as stored, and its size, which a coarse decode need not reach."""
    try:
        image = Image.open(io.BytesIO(encoded), formats=_FORMATS)
        size = image.size
        if coarse:
            image.draft(None, (1, 1))
        image.load()
    except UnidentifiedImageError:
        raise UnreadableImageError(f"not an image ({', '.join(_FORMATS)})") from None
    except _DECODE_ERRORS as error:
        raise UnreadableImageError(f"corrupt image ({error})") from None
    return image, size


def probe(encoded: bytes) -> tuple[tuple[int, int], int]:
    """Checks that an image decodes. Gives its size as displayed, and its EXIF orientation."""
    image, (width, height) = _load(encoded, coarse=True)
    tag = image.getexif().get(ExifTags.Base.Orientation, 1)
    orientation = tag if tag in range(1, 9) else 1
    return (height, width) if orientation > 4 else (width, height), orientation


def upright_rgb(image: Image.Image) -> Image.Image:
    """The image as displayed: rotated by its EXIF tag, in 8-bit RGB."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip deep values, not scale them
        values = np.nan_to_num(np.asarray(image, np.float32)).clip(0)
        white = next((white for white in _WHITES if values.max() <= white), values.max())
        image = Image.fromarray((values / white * 255).round().astype(np.uint8))
    return image.convert("RGB")


def decode(encoded: bytes) -> Image.Image:
    return upright_rgb(_load(encoded, coarse=False)[0])


def read_image(path: Path) -> Image.Image:
    try:
        return decode(path.read_bytes())
    except UnreadableImageError as error:
        raise UnreadableImageError(f"{path}: {error}") from None


@dataclass(frozen=True)
class Letterbox:
    """An image of `size`, scaled to fit a square of side `resolution` and centred in it."""

    size: tuple[int, int]
    resolution: int

    @property
    def window(self) -> tuple[int, int, int, int]:
        """The box that the image fills in the square."""
        width, height = (max(1, round(s * self.resolution / max(self.size))) for s in self.size)
        left, top = (self.resolution - width) // 2, (self.resolution - height) // 2
        return left, top, left + width, top + height

    def pixels(self, image: Image.Image) -> NDArray[np.uint8]:
        """[resolution, resolution, 3]"""
        left, top, right, bottom = self.window
        square = np.full((self.resolution, self.resolution, 3), FILL, np.uint8)
        resized = image.resize((right - left, bottom - top), Image.Resampling.BILINEAR)
        square[top:bottom, left:right] = np.asarray(resized)
        return square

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
