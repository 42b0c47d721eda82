"""The ground truth of a training batch."""

from typing import NamedTuple

from torch import Tensor


class Targets(NamedTuple):
    """The objects of each image, padded to one count."""

    boxes: Tensor
    """[batch, box, 4]"""
    classes: Tensor
    """[batch, box]"""
    valid: Tensor
    """[batch, box]: false for padding."""
    ignored: Tensor
    """[batch, region, 4]: neither object nor background. Padding has no area."""
