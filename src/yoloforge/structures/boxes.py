"""Box arithmetic. Inside the package a box is x1, y1, x2, y2 in pixels, unless named otherwise.

Every function takes [..., 4] boxes that broadcast against each other.
"""

import math

import torch
from torch import Tensor

from yoloforge.structures.shapes import area

_EPS = 1e-7


def sizes_wh(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def centres_xy(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def from_centre(centre_xy: Tensor, size_wh: Tensor) -> Tensor:
    """Return the boxes that have these centres and sizes, each [..., 2]."""
    return torch.cat([centre_xy - size_wh / 2, centre_xy + size_wh / 2], -1)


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
