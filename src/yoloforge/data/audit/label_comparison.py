"""Compares the labels of two images, in any order and whatever the images' scale."""

import numpy as np
from numpy.typing import NDArray

from yoloforge.data.records import CheckedImage

_SAME_PX = 1.01
"""The tolerance for a box's side: converters round corners, and some count pixels from 1."""


def same_labels(first: CheckedImage, second: CheckedImage) -> bool:
    """Return whether two images have the same classes and, to a pixel, the same boxes."""
    if first.labels == second.labels or len(first.labels) != len(second.labels):
        return first.labels == second.labels
    boxes_a, boxes_b, same_class = _side_by_side(first, second)
    close = same_class & (np.abs(boxes_a - boxes_b).max(-1) <= _SAME_PX)
    return bool(close.any(0).all() and close.any(1).all())


def same_objects(first: CheckedImage, second: CheckedImage) -> bool:
    """Return whether the second's labels, taken as detections, would hit half of the first's."""
    if not (first.labels and second.labels):
        return first.labels == second.labels
    boxes_a, boxes_b, same_class = _side_by_side(first, second)
    intersections = np.concatenate(
        [np.maximum(boxes_a, boxes_b)[..., :2], np.minimum(boxes_a, boxes_b)[..., 2:]], -1
    )
    hits = same_class & (3 * _area(intersections) >= _area(boxes_a) + _area(boxes_b))  # IoU >= 0.5
    return bool(hits.any(1).mean() >= 0.5)


def _side_by_side(
    first: CheckedImage, second: CheckedImage
) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.bool_]]:
    """Return boxes [M, 1, 4] and [1, N, 4] in the smaller image's pixels, and which pairs match.

    The last is [M, N], and true where both have one class and one crowd flag.
    """
    size = np.minimum(first.size, second.size)
    boxes_a, boxes_b = (
        (np.array([x.box for x in i.labels]) * np.tile(size / i.size, 2)).astype(np.float32)
        for i in (first, second)
    )
    kinds = [np.array([f"{x.crowd} {x.name}" for x in i.labels]) for i in (first, second)]
    return boxes_a[:, None], boxes_b[None], kinds[0][:, None] == kinds[1]


def _area(boxes: NDArray[np.float32]) -> NDArray[np.float32]:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1)
