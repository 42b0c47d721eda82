"""Box arithmetic. Inside the package a box is x1, y1, x2, y2 in pixels, unless named otherwise.

Every function takes [..., 4] boxes that broadcast against each other.
"""

import math

import torch
from torch import Tensor

_EPS = 1e-7


def sizes_wh(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def centres_xy(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def area(size_wh: Tensor) -> Tensor:
    # Not `prod`, whose gradient reads a value back from the device.
    return size_wh[..., 0] * size_wh[..., 1]


def iou(a: Tensor, b: Tensor) -> Tensor:
    shared_wh = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])
    overlap = area(shared_wh.clamp(min=0))
    return overlap / (area(sizes_wh(a)) + area(sizes_wh(b)) - overlap + _EPS)


def complete_iou(a: Tensor, b: Tensor) -> Tensor:
    """IoU, less penalties for distant centres and unlike proportions (Zheng et al., 2020)."""
    overlap = iou(a, b)
    hull_wh = torch.maximum(a[..., 2:], b[..., 2:]) - torch.minimum(a[..., :2], b[..., :2])
    distance = (centres_xy(a) - centres_xy(b)).square().sum(-1) / (hull_wh.square().sum(-1) + _EPS)
    unlike = 4 / math.pi**2 * (_slope(a) - _slope(b)).square()
    weight = (unlike / (1 - overlap + unlike + _EPS)).detach()
    return overlap - distance - weight * unlike


def _slope(boxes: Tensor) -> Tensor:
    width, height = sizes_wh(boxes).unbind(-1)
    return torch.atan(width / (height + _EPS))


def shape_iou(size_wh: Tensor, anchors_wh: Tensor) -> Tensor:
    """IoU of shapes that share a centre: [..., 2] and [K, 2] -> [..., K]."""
    size_wh = size_wh[..., None, :]
    overlap = area(torch.minimum(size_wh, anchors_wh))
    return overlap / (area(size_wh) + area(anchors_wh) - overlap)


def shape_fit(size_wh: Tensor, anchors_wh: Tensor) -> Tensor:
    """The worse of the two side ratios, 1 at best: [..., 2] and [K, 2] -> [..., K]."""
    ratio = size_wh[..., None, :] / anchors_wh
    return torch.minimum(ratio, 1 / ratio).amin(-1)
