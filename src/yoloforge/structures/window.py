"""Fitting an image to a model's input: one way, for training and for prediction."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

FILL = 114
"""The grey that pads images, and that shows where they are transparent."""


@dataclass(frozen=True)
class Window:
    """An image of `size`, scaled to fit an input and centred in it. Both are width and height."""

    size: tuple[int, int]
    input_size: tuple[int, int]

    @classmethod
    def square(cls, size: tuple[int, int], side: int) -> "Window":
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
        width, height = right - left, bottom - top
        # Bilinear sampling would skip pixels of a much larger image, so blocks are averaged first.
        block = max(1, min(image.width // width, image.height // height))
        across, down = block * width / image.width, block * height / image.height
        # By factors, and not to a size, since the last block may be partial.
        resized = cv2.resize(np.asarray(image.reduce(block)), None, fx=across, fy=down)
        padded = np.full((*self.input_size[::-1], 3), FILL, np.uint8)
        padded[top:bottom, left:right] = resized[:height, :width]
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
