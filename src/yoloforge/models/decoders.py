"""The grid of slots, which gives a head's outputs their meaning.

A slot is one anchor at one cell of one level. Slots are ordered by level (finest first), anchor,
row and column. With anchors, each holds x, y, w, h, objectness and one logit per class. Without,
it holds `BINS` logits for the distance to each side of the box, and one per class.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from yoloforge.models.architectures import Anchors
from yoloforge.models.slots import point_anchors, slot_places
from yoloforge.models.spec import ModelSpec

BOX, OBJECTNESS, CLASSES = slice(0, 4), 4, slice(5, None)
_OBJECTNESS_COLUMN = slice(4, 5)
"""What is exported keeps its axes: OpenCV loses count of them otherwise."""

BINS = 16
SIDES, POINT_CLASSES = slice(0, 4 * BINS), slice(4 * BINS, None)

MIN_FIT = 1 / 4
"""YOLOv7 decodes a side to at most four times its anchor's, so a worse fit is out of reach."""


class BoxDecoder(nn.Module, ABC):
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
    slot_cell_xy: Tensor
    """[slot, 2]. These three stand apart, as not every ONNX runtime can split a constant."""
    slot_stride: Tensor
    """[slot, 1]"""
    slot_anchor_wh: Tensor
    """[slot, 2]"""

    def __init__(self, anchors: Anchors, strides: Sequence[int], height: int, width: int) -> None:
        super().__init__()
        self.height, self.width = height, width
        self.levels = [(stride, height // stride, width // stride) for stride in strides]
        """Stride, rows and columns of each level, as plain numbers."""
        cells_wh = torch.tensor([(columns, rows) for _, rows, columns in self.levels])
        slots = cells_wh.prod(1).repeat_interleave(len(anchors[0]))  # for each level and anchor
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

    def places(self, slots: Tensor | None = None) -> list[Tensor]:
        """The cell [..., 2], stride [..., 1] and anchor [..., 2] of all slots, or of these."""
        columns = [self.slot_cell_xy, self.slot_stride, self.slot_anchor_wh]
        return columns if slots is None else [column[slots] for column in columns]

    @abstractmethod
    def boxes(self, logits: Tensor, slots: Tensor | None = None) -> Tensor:
        """Decodes the logits [..., field] of all slots, or of the given ones, to boxes [..., 4]."""

    @abstractmethod
    def scores(self, logits: Tensor) -> Tensor:
        """[..., field] -> [..., class]"""


def _around(centre_xy: Tensor, size_wh: Tensor) -> Tensor:
    return torch.cat([centre_xy - size_wh / 2, centre_xy + size_wh / 2], -1)


class Yolov7Decoder(BoxDecoder):
    """A centre reaches half a cell beyond its own, and each class has a score of its own."""

    def boxes(self, logits: Tensor, slots: Tensor | None = None) -> Tensor:
        cell_xy, stride, anchor_wh = self.places(slots)
        offset_xy, growth_wh = (2 * logits[..., BOX].sigmoid()).split(2, -1)
        return _around((cell_xy + offset_xy - 0.5) * stride, growth_wh.square() * anchor_wh)

    def scores(self, logits: Tensor) -> Tensor:
        objectness, classes = logits[..., _OBJECTNESS_COLUMN].sigmoid(), logits[..., CLASSES]
        is_trained = classes.shape[-1] > 1
        return objectness * classes.sigmoid() if is_trained else objectness


class Yolov2Decoder(BoxDecoder):
    """Direct location prediction: a centre stays in its cell. Classes share one softmax."""

    def boxes(self, logits: Tensor, slots: Tensor | None = None) -> Tensor:
        cell_xy, stride, anchor_wh = self.places(slots)
        offset_xy, growth_wh = logits[..., BOX].split(2, -1)
        # A side of twice the input's already spans it, wherever the centre is.
        size_wh = (anchor_wh * growth_wh.exp()).clamp(max=2 * max(self.height, self.width))
        return _around((cell_xy + offset_xy.sigmoid()) * stride, size_wh)

    def scores(self, logits: Tensor) -> Tensor:
        return logits[..., _OBJECTNESS_COLUMN].sigmoid() * logits[..., CLASSES].softmax(-1)


class PointDecoder(BoxDecoder):
    """One slot at the centre of each cell."""

    def __init__(self, strides: Sequence[int], height: int, width: int) -> None:
        super().__init__(point_anchors(strides), strides, height, width)

    def points(self, slots: Tensor | None = None) -> Tensor:
        cell_xy, stride, _ = self.places(slots)
        return (cell_xy + 0.5) * stride

    def anchor_boxes(self, slots: Tensor) -> Tensor:
        return _around(self.points(slots), self.places(slots)[2])

    def boxes(self, logits: Tensor, slots: Tensor | None = None) -> Tensor:
        bins = torch.arange(BINS, dtype=logits.dtype, device=logits.device)
        probs = logits[..., SIDES].unflatten(-1, (4, BINS)).softmax(-1)
        cells = (probs @ bins[:, None]).flatten(-2)
        before_xy, after_xy = (cells * self.places(slots)[1]).split(2, -1)
        return torch.cat([self.points(slots) - before_xy, self.points(slots) + after_xy], -1)

    def scores(self, logits: Tensor) -> Tensor:
        return logits[..., POINT_CLASSES].sigmoid()


def build_decoder(spec: ModelSpec, size: tuple[int, int] | None = None) -> BoxDecoder:
    """For an input of this width and height, or the card's. Anchors keep their size in pixels."""
    strides, (width, height) = spec.arch.strides, size or spec.input_size
    if spec.anchor_free:
        return PointDecoder(strides, height, width)
    kind = Yolov2Decoder if spec.head == "yolov2" else Yolov7Decoder
    return kind(spec.anchors, strides, height, width)
