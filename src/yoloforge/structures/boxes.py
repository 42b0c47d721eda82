"""Box arithmetic. Inside the package a box is x1, y1, x2, y2 in pixels, unless named otherwise.

Every function takes [..., 4] boxes that broadcast against each other.
"""

import math

import torch
from torch import Tensor

_EPS = 1e-7

MIN_FIT = 1 / 4
"""The `shape_fit` up to which a box is out of an anchor's reach.

YOLOv7 decodes a side to at most four times its anchor's.
"""


def sizes_wh(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def centres_xy(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def from_centre(centre_xy: Tensor, size_wh: Tensor) -> Tensor:
    """Return the boxes that have these centres and sizes, each [..., 2]."""
    return torch.cat([centre_xy - size_wh / 2, centre_xy + size_wh / 2], -1)


def area(size_wh: Tensor) -> Tensor:
    # The gradient of `prod` would read a value back from the device.
    return size_wh[..., 0] * size_wh[..., 1]


def iou(a: Tensor, b: Tensor) -> Tensor:
    overlap_wh = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])
    overlap = area(overlap_wh.clamp(min=0))
    return overlap / (area(sizes_wh(a)) + area(sizes_wh(b)) - overlap + _EPS)


def complete_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return CIoU: IoU less penalties for centre distance and aspect ratio (Zheng et al., 2020)."""
    overlap = iou(a, b)
    enclosing_wh = torch.maximum(a[..., 2:], b[..., 2:]) - torch.minimum(a[..., :2], b[..., :2])
    centre_gap = (centres_xy(a) - centres_xy(b)).square().sum(-1)
    distance = centre_gap / (enclosing_wh.square().sum(-1) + _EPS)
    aspect_gap = 4 / math.pi**2 * (_diagonal_angle(a) - _diagonal_angle(b)).square()
    weight = (aspect_gap / (1 - overlap + aspect_gap + _EPS)).detach()
    return overlap - distance - weight * aspect_gap


def _diagonal_angle(boxes: Tensor) -> Tensor:
    width, height = sizes_wh(boxes).unbind(-1)
    return torch.atan(width / (height + _EPS))


def shape_iou(size_wh: Tensor, anchors_wh: Tensor) -> Tensor:
    """Return the IoU of shapes that share a centre: [..., 2] and [K, 2] -> [..., K]."""
    size_wh = size_wh[..., None, :]
    overlap = area(torch.minimum(size_wh, anchors_wh))
    return overlap / (area(size_wh) + area(anchors_wh) - overlap)


def shape_fit(size_wh: Tensor, anchors_wh: Tensor) -> Tensor:
    """Return the worse of the two side ratios, 1 at best: [..., 2] and [K, 2] -> [..., K]."""
    ratio = size_wh[..., None, :] / anchors_wh
    return torch.minimum(ratio, 1 / ratio).amin(-1)
