"""Mosaic, zoom, shift, flip, mixup and colour for a whole batch, as tensor work of fixed shape."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from yoloforge.config.schema import AugmentParams
from yoloforge.structures.boxes import area, sizes_wh
from yoloforge.structures.targets import Targets
from yoloforge.training.loader.batch_loader import PADDING_PIXELS, DeviceImageBuffer
from yoloforge.training.loader.sampler import TILES, AugmentDraw

_MIN_VISIBLE = 0.4
"""A box of which a crop leaves less than this share is ignored: it is no longer a fair target."""


class Batch(NamedTuple):
    images: Tensor
    """[batch, 3, y, x], from 0 to 1."""
    targets: Targets
    overflow: Tensor
    """How many objects did not fit the fixed count, and became ignored regions."""


class _Layout(NamedTuple):
    """Where each sample's tiles go. A tile's pin is the point of it that lands on the centre."""

    side: int
    shown: Tensor
    """[batch, tile]"""
    pins_xy: Tensor
    """[batch, tile, 2]"""
    centre_xy: Tensor
    """[batch, 2]"""
    scale: Tensor
    """[batch]"""


def box_capacity(most_boxes: int, average: float, params: AugmentParams) -> int:
    """Room for the busiest image beside a whole mosaic of average ones, or two under mixup."""
    mosaics = 2 if params.mixup else 1
    return params.max_boxes or max(16, most_boxes + math.ceil(mosaics * TILES * average))


class Augmenter:
    def __init__(self, pool: DeviceImageBuffer, params: AugmentParams) -> None:
        self.pool, self.mixup = pool, params.mixup > 0
        average = len(pool.labels.boxes) / len(pool.labels.counts)
        self.capacity = box_capacity(pool.most_boxes, average, params)
        tile = torch.arange(TILES, device=pool.device)
        self._is_first = tile == 0
        self._is_before_xy = torch.stack([tile % 2 == 0, tile < 2], 1)  # [tile, 2]

    def __call__(self, draw: AugmentDraw, side: int) -> Batch:
        # A tile maps to the output by: output = centre + scale * (position in its square - pin).
        windows = self.pool.labels.windows[draw.images]  # [batch, tile, 4]
        touching_xy = torch.where(self._is_before_xy, windows[..., 2:], windows[..., :2])
        layout = _Layout(
            side=side,
            shown=draw.mosaic[:, None] | self._is_first,
            pins_xy=torch.where(draw.mosaic[:, None, None], touching_xy, self.pool.side / 2),
            centre_xy=(side * draw.centre_xy).round(),  # so that with no zoom, pixels stay exact
            scale=draw.zoom * (side / self.pool.side),
        )
        pixels, labels = self._sample(draw, windows, layout), self._move_labels(draw, layout)
        if self.mixup:
            pixels = pixels.lerp_(pixels.roll(1, 0), draw.mix[:, None, None])
            boxes, classes, objects, ignored = (tensor.roll(1, 0) for tensor in labels)
            mixed = draw.mix[:, None] > 0
            partner = boxes, classes, objects & mixed, ignored & mixed
            labels = [torch.cat(pair, 1) for pair in zip(labels, partner, strict=True)]
        images = _recoloured(pixels, draw.colour / 255).clamp_(0, 1).view(-1, side, side, 3)
        return Batch(images.permute(0, 3, 1, 2), *self._pack(*labels))

    def _sample(self, draw: AugmentDraw, windows: Tensor, layout: _Layout) -> Tensor:
        """Looks up the nearest pixel of the pool for each of the output: [batch, y x, 3]."""
        y = torch.arange(layout.side, device=windows.device) + 0.5
        x = torch.where(draw.flip[:, None], layout.side - y, y)
        from_centre = torch.stack([x, y.expand_as(x)], 1) - layout.centre_xy[..., None]
        from_pin = (from_centre / layout.scale[:, None, None]).floor()

        # Nothing rotates, so x and y are worked out apart, for each tile: [batch, tile, 2, side]
        source = layout.pins_xy[..., None] + from_pin[:, None]
        inside = (source >= windows[..., :2, None]) & (source < windows[..., 2:, None])
        in_columns, in_rows = (inside & layout.shown[..., None, None]).double().unbind(2)
        columns, rows = source.double().unbind(2)
        pool_rows = draw.places[..., None] * self.pool.side + rows
        row_starts = PADDING_PIXELS + pool_rows * self.pool.side

        # A pixel lies in the rows and columns of one tile at most. So the sum over tiles of
        # in_rows * in_columns * (row_start + column) is its number, or else 0, which is padding.
        down = torch.cat([in_rows * row_starts, in_rows], 1)
        across = torch.cat([in_columns, in_columns * columns], 1)
        numbers = (down.mT @ across).long()
        return self.pool.pixels.index_select(0, numbers.flatten()).float().view(len(x), -1, 3)

    def _move_labels(self, draw: AugmentDraw, layout: _Layout) -> list[Tensor]:
        """Boxes, classes, and masks of objects and of ignored regions: [batch, tile x box, ...]."""
        known, side = self.pool.labels, layout.side
        position = torch.arange(self.pool.most_boxes, device=self.pool.device)
        present = (position < known.counts[draw.images][..., None]) & layout.shown[..., None]
        rows = (known.starts[draw.images][..., None] + position) * present

        from_pin = known.boxes[rows] - layout.pins_xy.tile(2)[:, :, None]
        whole = from_pin * layout.scale.view(-1, 1, 1, 1) + layout.centre_xy.tile(2)[:, None, None]
        x1, y1, x2, y2 = whole.unbind(-1)
        mirrored = torch.stack([side - x2, y1, side - x1, y2], -1)
        boxes = torch.where(draw.flip[:, None, None, None], mirrored, whole).clamp(0, side)
        visible = area(sizes_wh(boxes))
        present = present & (visible > 0)
        objects = present & ~known.crowd[rows] & (visible >= _MIN_VISIBLE * area(sizes_wh(whole)))
        labels = boxes, known.classes[rows], objects, present & ~objects
        return [tensor.flatten(1, 2) for tensor in labels]

    def _pack(
        self, boxes: Tensor, classes: Tensor, objects: Tensor, ignored: Tensor
    ) -> tuple[Targets, Tensor]:
        """Moves each image's objects to the front, and keeps as many as there is room for."""
        overflow = objects & (objects.cumsum(1) > self.capacity)
        kept = objects.byte().argsort(dim=1, descending=True, stable=True)[:, : self.capacity]
        targets = Targets(
            boxes=boxes.take_along_dim(kept[..., None], 1),
            classes=classes.gather(1, kept),
            valid=objects.gather(1, kept),
            ignored=boxes * (ignored | overflow)[..., None],
        )
        return targets, overflow.sum()


def _recoloured(pixels: Tensor, maps: Tensor) -> Tensor:
    """Four pixels at a time, since a product only three wide is slow on a CPU."""
    for_four = torch.kron(torch.eye(4, device=maps.device)[None], maps.contiguous())
    return pixels.view(len(pixels), -1, 12) @ for_four.mT
