"""How the labels of two images compare, in any order and whatever the images' scale."""

import numpy as np
from numpy.typing import NDArray

from yoloforge.data.records import Checked

_SAME_PX = 1.01
"""Converters round corners, and some count pixels from 1."""


def same_labels(first: Checked, second: Checked) -> bool:
    if first.labels == second.labels or len(first.labels) != len(second.labels):
        return first.labels == second.labels
    ours, theirs, same_class = _side_by_side(first, second)
    close = same_class & (np.abs(ours - theirs).max(-1) <= _SAME_PX)
    return bool(close.any(0).all() and close.any(1).all())


def same_objects(first: Checked, second: Checked) -> bool:
    """Whether the second's labels, taken as detections, would hit half of the first's."""
    if not (first.labels and second.labels):
        return first.labels == second.labels
    ours, theirs, same_class = _side_by_side(first, second)
    shared = np.concatenate(
        [np.maximum(ours, theirs)[..., :2], np.minimum(ours, theirs)[..., 2:]], -1
    )
    hits = same_class & (3 * _area(shared) >= _area(ours) + _area(theirs))  # an IoU of 0.5
    return bool(hits.any(1).mean() >= 0.5)


def _side_by_side(
    first: Checked, second: Checked
) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.bool_]]:
    """Boxes [M, 1, 4] and [1, N, 4] in the smaller image's pixels, and which share a class."""
    size = np.minimum(first.size, second.size)
    ours, theirs = (
        (np.array([x.box for x in i.labels]) * np.tile(size / i.size, 2)).astype(np.float32)
        for i in (first, second)
    )
    kinds = [np.array([f"{x.crowd} {x.name}" for x in i.labels]) for i in (first, second)]
    return ours[:, None], theirs[None], kinds[0][:, None] == kinds[1]


def _area(boxes: NDArray[np.float32]) -> NDArray[np.float32]:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1)
