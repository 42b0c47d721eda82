"""Where a head's slots lie in an input. It needs no PyTorch, as the ONNX predictor has none."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from yoloforge.models.architectures import Anchors


def point_anchors(strides: Sequence[int]) -> Anchors:
    """The anchor-free head's one anchor on each level: eight cells square, and only for ATSS."""
    return tuple(((8 * stride, 8 * stride),) for stride in strides)


def slot_places(
    anchors: Anchors, strides: Sequence[int], height: int, width: int
) -> list[NDArray[np.float32]]:
    """Each slot's cell as x and y [slot, 2], stride [slot, 1] and anchor [slot, 2]."""
    planes = []
    for stride, level in zip(strides, anchors, strict=True):
        rows, columns = np.indices((height // stride, width // stride)).reshape(2, -1)
        for anchor_wh in level:
            shared = np.tile([stride, *anchor_wh], (len(rows), 1))
            planes.append(np.column_stack([columns, rows, shared]))
    return [part.astype(np.float32) for part in np.hsplit(np.concatenate(planes), [2, 3])]
