"""How alike the shapes of boxes and anchors are, for NumPy's arrays and PyTorch's tensors alike.

Each function compares sizes [..., 2] with anchors [K, 2], as width and height, and gives [..., K].
"""

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

Array = TypeVar("Array", "NDArray[np.float64]", "Tensor")

MIN_FIT = 1 / 4
"""The `shape_fit` up to which a box is out of an anchor's reach.

YOLOv7 decodes a side to at most four times its anchor's.
"""


def area(size_wh: Array) -> Array:
    # The gradient of `prod` would read a value back from the device.
    return size_wh[..., 0] * size_wh[..., 1]


def shape_iou(size_wh: Array, anchors_wh: Array) -> Array:
    """Return the IoU of shapes that share a centre."""
    size_wh = size_wh[..., None, :]
    overlap = area(size_wh.clip(max=anchors_wh))
    return overlap / (area(size_wh) + area(anchors_wh) - overlap)


def shape_fit(size_wh: Array, anchors_wh: Array) -> Array:
    """Return the worse of the two side ratios, which is 1 at best."""
    ratio = size_wh[..., None, :] / anchors_wh
    fit_wh = ratio.clip(max=1 / ratio)
    return fit_wh[..., 0].clip(max=fit_wh[..., 1])
