"""The ground truth of a training batch."""

from typing import NamedTuple

from torch import Tensor


class Targets(NamedTuple):
    """The objects of each image, padded to one count."""

    boxes: Tensor
    """The boxes as x1, y1, x2, y2 in input pixels, [batch, box, 4]."""
    classes: Tensor
    """The class index of each box, [batch, box]."""
    valid: Tensor
    """The mask of real boxes, [batch, box]. It is false for padding."""
    ignored: Tensor
    """Regions that are neither object nor background, [batch, region, 4]. Padding has no area."""
