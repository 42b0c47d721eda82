"""Mosaic, zoom, shift, flip, mixup and colour for a whole batch, as tensor work of fixed shape."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from yoloforge.config.schema import AugmentParams
from yoloforge.structures.boxes import sizes_wh
from yoloforge.structures.shapes import area
from yoloforge.structures.targets import Targets
from yoloforge.training.loader.batch_loader import PADDING_PIXELS, DeviceImageBuffer
from yoloforge.training.loader.sampler import TILES, AugmentDraw

_MIN_VISIBLE = 0.4
"""The least fraction of its area that a cropped box must keep, or it is an ignored region."""


class Batch(NamedTuple):
    """An augmented batch, ready for the network and the loss."""

    images: Tensor
    """[batch, 3, y, x]: RGB from 0 to 1."""
    targets: Targets
    overflow: Tensor
    """How many objects did not fit the fixed count, and became ignored regions."""


class _Layout(NamedTuple):
    """Where each sample's tiles go. A tile's pin is the point of it that lands on the centre."""

    side: int
    shown: Tensor
    """[batch, tile]: whether the tile is part of the sample."""
    pins_xy: Tensor
    """[batch, tile, 2]: each tile's pin, in the pixels of its cached square."""
    centre_xy: Tensor
    """[batch, 2]: where the pins land, in output pixels."""
    scale: Tensor
    """[batch]: output pixels for each cached pixel."""


def box_capacity(max_per_image: int, mean_per_image: float, params: AugmentParams) -> int:
    """Return the number of boxes that each sample is padded to.

    That is room for the busiest image beside a mosaic of average ones, or two under mixup.
    """
    mosaics = 2 if params.mixup else 1
    return params.max_boxes or max(16, max_per_image + math.ceil(mosaics * TILES * mean_per_image))


class Augmenter:
    """The augmentation pipeline, which makes a `Batch` from a draw and the buffered images."""

    def __init__(self, buffer: DeviceImageBuffer, params: AugmentParams) -> None:
        self.buffer = buffer
        self.mixup = params.mixup > 0
        mean_per_image = len(buffer.labels.boxes) / len(buffer.labels.counts)
        self.capacity = box_capacity(buffer.max_boxes_per_image, mean_per_image, params)
        tile = torch.arange(TILES, device=buffer.device)
        self._is_first = tile == 0
        self._is_before_xy = torch.stack([tile % 2 == 0, tile < 2], 1)  # [tile, 2]

    def __call__(self, draw: AugmentDraw, side: int) -> Batch:
        """Return the batch that `draw` describes, as squares of `side` pixels."""
        # A tile maps to the output by: output = centre + scale * (position in its square - pin).
        input_boxes = self.buffer.labels.input_boxes[draw.images]  # [batch, tile, 4]
        touching_xy = torch.where(self._is_before_xy, input_boxes[..., 2:], input_boxes[..., :2])
        layout = _Layout(
            side=side,
            shown=draw.mosaic[:, None] | self._is_first,
            pins_xy=torch.where(draw.mosaic[:, None, None], touching_xy, self.buffer.side / 2),
            centre_xy=(side * draw.centre_xy).round(),  # rounded, to keep unzoomed pixels exact
            scale=draw.zoom * (side / self.buffer.side),
        )
        pixels = self._warp_pixels(draw, input_boxes, layout)
        labels = self._warp_labels(draw, layout)
        if self.mixup:
            pixels = pixels.lerp_(pixels.roll(1, 0), draw.mix[:, None, None])
            boxes, classes, objects, ignored = (tensor.roll(1, 0) for tensor in labels)
            mixed = draw.mix[:, None] > 0
            partner = boxes, classes, objects & mixed, ignored & mixed
            labels = [torch.cat(pair, 1) for pair in zip(labels, partner, strict=True)]
        images = _jitter_colours(pixels, draw.colour / 255).clamp_(0, 1).view(-1, side, side, 3)
        return Batch(images.permute(0, 3, 1, 2), *self._pack(*labels))

    def _warp_pixels(self, draw: AugmentDraw, input_boxes: Tensor, layout: _Layout) -> Tensor:
        """Return the output's pixels, [batch, y * x, 3], by nearest-neighbour lookup."""
        y = torch.arange(layout.side, device=input_boxes.device) + 0.5
        x = torch.where(draw.flip[:, None], layout.side - y, y)
        from_centre = torch.stack([x, y.expand_as(x)], 1) - layout.centre_xy[..., None]
        from_pin = (from_centre / layout.scale[:, None, None]).floor()

        # Nothing rotates, so x and y are worked out apart, for each tile: [batch, tile, 2, side]
        source = layout.pins_xy[..., None] + from_pin[:, None]
        inside = (source >= input_boxes[..., :2, None]) & (source < input_boxes[..., 2:, None])
        in_columns, in_rows = (inside & layout.shown[..., None, None]).double().unbind(2)
        columns, rows = source.double().unbind(2)
        pixel_rows = draw.buffer_rows[..., None] * self.buffer.side + rows
        row_starts = PADDING_PIXELS + pixel_rows * self.buffer.side

        # A pixel lies in the rows and columns of one tile at most. So the sum over tiles of
        # in_rows * in_columns * (row_start + column) is its index, or else 0, which is padding.
        down = torch.cat([in_rows * row_starts, in_rows], 1)
        across = torch.cat([in_columns, in_columns * columns], 1)
        indices = (down.mT @ across).long()
        return self.buffer.pixels.index_select(0, indices.flatten()).float().view(len(x), -1, 3)

    def _warp_labels(self, draw: AugmentDraw, layout: _Layout) -> list[Tensor]:
        """Return boxes, classes, and the masks of objects and of ignored regions.

        Each is [batch, tile * box, ...], with the boxes in output pixels.
        """
        gt = self.buffer.labels
        side = layout.side
        position = torch.arange(self.buffer.max_boxes_per_image, device=self.buffer.device)
        present = (position < gt.counts[draw.images][..., None]) & layout.shown[..., None]
        rows = (gt.starts[draw.images][..., None] + position) * present

        from_pin = gt.boxes[rows] - layout.pins_xy.tile(2)[:, :, None]
        centres = layout.centre_xy.tile(2)[:, None, None]
        unclipped = from_pin * layout.scale.view(-1, 1, 1, 1) + centres
        x1, y1, x2, y2 = unclipped.unbind(-1)
        flipped = torch.stack([side - x2, y1, side - x1, y2], -1)
        boxes = torch.where(draw.flip[:, None, None, None], flipped, unclipped).clamp(0, side)
        visible = area(sizes_wh(boxes))
        present = present & (visible > 0)
        is_visible_enough = visible >= _MIN_VISIBLE * area(sizes_wh(unclipped))
        objects = present & ~gt.crowd[rows] & is_visible_enough
        labels = boxes, gt.classes[rows], objects, present & ~objects
        return [tensor.flatten(1, 2) for tensor in labels]

    def _pack(
        self, boxes: Tensor, classes: Tensor, objects: Tensor, ignored: Tensor
    ) -> tuple[Targets, Tensor]:
        """Return targets padded to `capacity` boxes, and the number of objects that did not fit."""
        overflow = objects & (objects.cumsum(1) > self.capacity)
        kept = objects.byte().argsort(dim=1, descending=True, stable=True)[:, : self.capacity]
        targets = Targets(
            boxes=boxes.take_along_dim(kept[..., None], 1),
            classes=classes.gather(1, kept),
            valid=objects.gather(1, kept),
            ignored=boxes * (ignored | overflow)[..., None],
        )
        return targets, overflow.sum()


def _jitter_colours(pixels: Tensor, maps: Tensor) -> Tensor:
    """Return the pixels multiplied by each sample's 3 x 3 colour map.

    It takes four pixels at a time, since a product only three wide is slow on a CPU.
    """
    for_four = torch.kron(torch.eye(4, device=maps.device)[None], maps.contiguous())
    return pixels.view(len(pixels), -1, 12) @ for_four.mT
