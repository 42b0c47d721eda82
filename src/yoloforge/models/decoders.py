"""Box decoders, which turn a head's logits into boxes and scores. Each family has its own.

A slot is one anchor at one cell of one level. Slots are ordered by level (finest first), anchor,
row and column. Each holds x, y, w, h, objectness and one logit per class. One of the anchor-free
head's holds `BINS` logits for the distance to each side of the box, and one per class.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from yoloforge.config.catalogue import Anchors
from yoloforge.models.slots import point_anchors, slot_places
from yoloforge.structures.boxes import from_centre

BOX = slice(0, 4)
OBJECTNESS = 4
OBJECTNESS_COLUMN = slice(4, 5)
"""Objectness with its axis kept, for exported graphs: OpenCV loses count of axes otherwise."""
CLASSES = slice(5, None)

BINS = 16
SIDES = slice(0, 4 * BINS)
POINT_CLASSES = slice(4 * BINS, None)


class BoxDecoder(nn.Module, ABC):
    """The decoder of a head's logits for one input size. It knows where each slot lies."""

    anchors_wh: Tensor
    """The anchors in pixels, [level, anchor, 2]."""
    strides: Tensor
    """The stride of each level, [level]."""
    cells_wh: Tensor
    """The columns and rows of each level, [level, 2]."""
    first_slot: Tensor
    """The slot of the top left cell, [level, anchor]."""
    level: Tensor
    """The level of each slot, [slot]."""
    # The next three are separate buffers, because not every ONNX runtime can split a constant.
    slot_cell_xy: Tensor
    """The column and row of each slot, [slot, 2]."""
    slot_stride: Tensor
    """The stride of each slot, [slot, 1]."""
    slot_anchor_wh: Tensor
    """The anchor of each slot, [slot, 2]."""

    def __init__(self, anchors: Anchors, strides: Sequence[int], height: int, width: int) -> None:
        super().__init__()
        self.height = height
        self.width = width
        self.levels = [(stride, height // stride, width // stride) for stride in strides]
        """The stride, rows and columns of each level, as plain numbers."""
        cells_wh = torch.tensor([(columns, rows) for _, rows, columns in self.levels])
        slots = cells_wh.prod(1).repeat_interleave(len(anchors[0]))  # [level x anchor]
        cell_xy, stride, anchor_wh = map(torch.tensor, slot_places(anchors, strides, height, width))
        buffers = {
            "anchors_wh": torch.tensor(anchors, dtype=torch.float32),
            "strides": torch.tensor(strides, dtype=torch.float32),
            "cells_wh": cells_wh,
            "first_slot": (slots.cumsum(0) - slots).view(len(strides), -1),
            "level": torch.repeat_interleave(slots.view(len(strides), -1).sum(1)),
            "slot_cell_xy": cell_xy,
            "slot_stride": stride,
            "slot_anchor_wh": anchor_wh,
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    def priors(self, slots: Tensor | None = None) -> list[Tensor]:
        """Return the cell [..., 2], stride [..., 1] and anchor [..., 2] of these slots, or all."""
        columns = [self.slot_cell_xy, self.slot_stride, self.slot_anchor_wh]
        return columns if slots is None else [column[slots] for column in columns]

    @abstractmethod
    def boxes(self, logits: Tensor, slots: Tensor | None = None) -> Tensor:
        """Decode the logits [..., field] of these slots, or of all, to boxes [..., 4]."""

    @abstractmethod
    def scores(self, logits: Tensor) -> Tensor:
        """Decode logits [..., field] to scores [..., class], from 0 to 1."""


class PointDecoder(BoxDecoder):
    """A decoder without anchors, which has one slot at the centre of each cell."""

    def __init__(self, strides: Sequence[int], height: int, width: int) -> None:
        super().__init__(point_anchors(strides), strides, height, width)

    def points(self, slots: Tensor | None = None) -> Tensor:
        """Return the centres [..., 2] of these slots' cells, or of all, in pixels."""
        cell_xy, stride, _ = self.priors(slots)
        return (cell_xy + 0.5) * stride

    def anchor_boxes(self, slots: Tensor) -> Tensor:
        """Return the square anchor [..., 4] around each of these slots' points."""
        return from_centre(self.points(slots), self.priors(slots)[2])


class AnchorFreeDecoder(PointDecoder):
    """The anchor-free head's decoding: each side lies at the mean of a distribution over bins."""

    def boxes(self, logits: Tensor, slots: Tensor | None = None) -> Tensor:
        bins = torch.arange(BINS, dtype=logits.dtype, device=logits.device)
        probs = logits[..., SIDES].unflatten(-1, (4, BINS)).softmax(-1)
        cells = (probs @ bins[:, None]).flatten(-2)
        before_xy, after_xy = (cells * self.priors(slots)[1]).split(2, -1)
        return torch.cat([self.points(slots) - before_xy, self.points(slots) + after_xy], -1)

    def scores(self, logits: Tensor) -> Tensor:
        return logits[..., POINT_CLASSES].sigmoid()
