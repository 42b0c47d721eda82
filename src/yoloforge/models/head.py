"""The anchor head, and the grid of slots that gives its outputs a meaning.

A slot is one anchor at one cell of one level. Slots are ordered by level (finest first), anchor,
row and column. Each holds x, y, w, h, objectness and one logit per class.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from yoloforge.models.blocks import Foldable, conv_with
from yoloforge.models.families import STOCK_RESOLUTION, Anchors

BOX, OBJECTNESS, CLASSES = slice(0, 4), 4, slice(5, None)

MIN_FIT = 1 / 4
"""A decoded side is at most four times its anchor's, so a box that fits worse is out of reach."""


def _output_conv(inputs: int, anchors: int, classes: int, stride: int) -> nn.Conv2d:
    """Starts at the priors: eight objects in an image, and classes about equally likely."""
    conv = nn.Conv2d(inputs, anchors * (5 + classes), 1)
    bias = conv.get_parameter("bias").data.view(anchors, -1)
    bias[:, OBJECTNESS] += math.log(8 / (STOCK_RESOLUTION / stride) ** 2)
    bias[:, CLASSES] += math.log(0.6 / (classes - 0.99))
    return conv


class Implicit(Foldable):
    """A 1x1 convolution between a learnt shift and a learnt scale: YOLOR's implicit knowledge."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv
        self.shift = nn.Parameter(torch.empty(conv.in_channels).normal_(0, 0.02))
        self.scale = nn.Parameter(torch.empty(conv.out_channels).normal_(1, 0.02))

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x + self.shift[:, None, None]) * self.scale[:, None, None]

    def folded(self) -> nn.Module:
        weight = self.conv.weight
        bias = self.conv.get_parameter("bias") + weight.flatten(1) @ self.shift
        return conv_with(self.conv, weight * self.scale[:, None, None, None], bias * self.scale)


class Head(nn.Module):
    """One map for each level -> logits [batch, slot, 5 + classes]."""

    def __init__(
        self,
        widths: Sequence[int],
        strides: Sequence[int],
        anchors: int,
        classes: int,
        *,
        implicit: bool,
    ) -> None:
        super().__init__()
        self.anchors = anchors
        convs = [_output_conv(w, anchors, classes, s) for w, s in zip(widths, strides, strict=True)]
        self.outputs = nn.ModuleList(map(Implicit, convs) if implicit else convs)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        levels = []
        for output, x in zip(self.outputs, maps, strict=True):
            by_anchor = output(x).flatten(2).unflatten(1, (self.anchors, -1))  # [B, A, field, cell]
            levels.append(by_anchor.transpose(2, 3).flatten(1, 2))
        return torch.cat(levels, 1)


class Grid(nn.Module):
    """Where each slot lies, for one input size."""

    anchors_wh: Tensor
    """[level, anchor, 2], in pixels."""
    strides: Tensor
    """[level]"""
    cells_wh: Tensor
    """[level, 2]: columns and rows."""
    first_slot: Tensor
    """[level, anchor]: the slot of the top left cell."""
    level: Tensor
    """[slot]"""
    priors: Tensor
    """[slot, 5]: column, row, stride, anchor width and anchor height."""

    def __init__(self, anchors: Anchors, strides: Sequence[int], height: int, width: int) -> None:
        super().__init__()
        self.levels = [(stride, height // stride, width // stride) for stride in strides]
        """Stride, rows and columns of each level, as plain numbers."""
        planes = []  # one for each anchor of each level
        for (stride, rows, columns), level in zip(self.levels, anchors, strict=True):
            cells_xy = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
            for anchor_wh in level:
                shared = torch.tensor([stride, *anchor_wh], dtype=torch.float32)
                planes.append(torch.cat([cells_xy, shared.expand(len(cells_xy), 3)], 1))
        slots = torch.tensor([len(plane) for plane in planes])
        buffers = {
            "anchors_wh": torch.tensor(anchors, dtype=torch.float32),
            "strides": torch.tensor(strides, dtype=torch.float32),
            "cells_wh": torch.tensor([(columns, rows) for _, rows, columns in self.levels]),
            "first_slot": (slots.cumsum(0) - slots).view(len(strides), -1),
            "level": torch.repeat_interleave(slots.view(len(strides), -1).sum(1)),
            "priors": torch.cat(planes),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    def boxes(self, logits: Tensor, slots: Tensor | None = None) -> Tensor:
        """Decodes the logits [..., field] of all slots, or of the given ones, to boxes [..., 4]."""
        priors = self.priors if slots is None else self.priors[slots]
        cell_xy, stride, anchor_wh = priors.split([2, 1, 2], -1)
        offset_xy, growth_wh = (2 * logits[..., BOX].sigmoid()).split(2, -1)
        centre_xy = (cell_xy + offset_xy - 0.5) * stride
        half_wh = growth_wh.square() * anchor_wh / 2
        return torch.cat([centre_xy - half_wh, centre_xy + half_wh], -1)


def class_scores(logits: Tensor) -> Tensor:
    """[..., field] -> [..., class]. A lone class's logit is never trained, so it is not used."""
    objectness, classes = logits[..., OBJECTNESS, None].sigmoid(), logits[..., CLASSES]
    return objectness if classes.shape[-1] == 1 else objectness * classes.sigmoid()
