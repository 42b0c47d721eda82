"""How a rectangle of an image maps to a network's input, in training and in prediction alike."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from yoloforge.structures.box_formats import PixelBox, Size

FILL = 114
"""The grey that pads images, and that shows where they are transparent."""


@dataclass(frozen=True)
class Window:
    """A rectangle of an image, letterboxed: scaled to fit an input, centred in it and padded."""

    image_size: Size
    input_size: Size
    crop: PixelBox | None = None
    """The rectangle of the image that the input shows. None is the whole image."""

    def __post_init__(self) -> None:
        if self.crop is None:
            return
        left, top, right, bottom = self.crop
        width, height = self.image_size
        if not (0 <= left < right <= width and 0 <= top < bottom <= height):
            raise ValueError(f"crop {self.crop} is empty or outside a {width} by {height} image")

    @classmethod
    def square(cls, image_size: Size, side: int) -> "Window":
        """Return the window that shows a whole image in a square input."""
        return cls(image_size, (side, side))

    @property
    def image_box(self) -> PixelBox:
        """The rectangle that the window covers, in pixels of the image."""
        return self.crop or (0, 0, *self.image_size)

    @cached_property
    def input_box(self) -> PixelBox:
        """The rectangle that the window fills, in pixels of the input. The rest is padding."""
        size = _size_of(self.image_box)
        sides = zip(self.input_size, size, strict=True)
        input_side, image_side = min(sides, key=lambda pair: pair[0] / pair[1])
        width, height = (max(1, round(side * input_side / image_side)) for side in size)
        left = (self.input_size[0] - width) // 2
        top = (self.input_size[1] - height) // 2
        return left, top, left + width, top + height

    def pixels(self, image: Image.Image) -> NDArray[np.uint8]:
        """Return the input's pixels [y, x, 3], given the whole image."""
        if self.crop:
            image = image.crop(self.crop)
        left, top, right, bottom = self.input_box
        width, height = _size_of(self.input_box)
        # Bilinear sampling would skip pixels of a much larger image, so blocks are averaged first.
        block = max(1, min(image.width // width, image.height // height))
        # The last block may be partial, so the rest is scaled by factors and not to a size.
        scale_x = block * width / image.width
        scale_y = block * height / image.height
        resized = cv2.resize(np.asarray(image.reduce(block)), None, fx=scale_x, fy=scale_y)
        padded = np.full((*self.input_size[::-1], 3), FILL, np.uint8)
        padded[top:bottom, left:right] = resized[:height, :width]
        return padded

    def to_input(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """Map boxes [..., 4] from the image to the input, without clipping them."""
        return (boxes - _origin_of(self.image_box)) * self._scale + _origin_of(self.input_box)

    def to_image(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """Map boxes [..., 4] from the input to the image, and clip them to the window."""
        in_window = (boxes - _origin_of(self.input_box)) / self._scale
        limits = np.array(_size_of(self.image_box) * 2, np.float32)
        return in_window.clip(0, limits) + _origin_of(self.image_box)

    def overlaps(self, boxes: NDArray[np.float32]) -> NDArray[np.bool_]:
        """Return which of the input's boxes [N, 4] have any area outside the padding."""
        clipped = self.to_image(boxes)
        return (clipped[:, 2] > clipped[:, 0]) & (clipped[:, 3] > clipped[:, 1])

    @property
    def _scale(self) -> NDArray[np.float32]:
        """Input pixels for each image pixel, for each of a box's four numbers."""
        scale_xy = np.divide(_size_of(self.input_box), _size_of(self.image_box))
        return np.tile(scale_xy, 2).astype(np.float32)


def _size_of(box: PixelBox) -> Size:
    left, top, right, bottom = box
    return right - left, bottom - top


def _origin_of(box: PixelBox) -> NDArray[np.float32]:
    """Return a box's top left corner twice, which is the shift that moves other boxes there."""
    return np.array(box[:2] * 2, np.float32)
