"""Where a head's slots lie in an input. It needs no PyTorch, so that an ONNX detector can ask."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from yoloforge.config.catalogue import Anchors


def point_anchors(strides: Sequence[int]) -> Anchors:
    """Return one anchor for each level, eight cells square: what ATSS uses for a head with none."""
    return tuple(((8 * stride, 8 * stride),) for stride in strides)


def slot_places(
    anchors: Anchors, strides: Sequence[int], height: int, width: int
) -> list[NDArray[np.float32]]:
    """Return each slot's cell as x and y [slot, 2], its stride [slot, 1] and anchor [slot, 2]."""
    planes = []
    for stride, level in zip(strides, anchors, strict=True):
        rows, columns = np.indices((height // stride, width // stride)).reshape(2, -1)
        for anchor_wh in level:
            shared = np.tile([stride, *anchor_wh], (len(rows), 1))
            planes.append(np.column_stack([columns, rows, shared]))
    return [part.astype(np.float32) for part in np.hsplit(np.concatenate(planes), [2, 3])]
