"""Mosaic, zoom, shift, flip, mixup and colour for a whole batch, as tensor work of fixed shape."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from yoloforge.boxes import area, sizes_wh
from yoloforge.config import AugmentParams
from yoloforge.data.images import FILL
from yoloforge.training.pool import Pool
from yoloforge.training.sampling import TILES, Draw

_MIN_VISIBLE = 0.4
"""A box of which a crop leaves less than this share is ignored: it is no longer a fair target."""


class Targets(NamedTuple):
    """The objects of each image, padded to one count."""

    boxes: Tensor
    """[batch, box, 4]"""
    classes: Tensor
    """[batch, box]"""
    real: Tensor
    """[batch, box]: false for padding."""
    ignored: Tensor
    """[batch, region, 4]: neither object nor background. Padding has no area."""


class Batch(NamedTuple):
    images: Tensor
    """[batch, 3, y, x], from 0 to 1."""
    targets: Targets
    overflow: Tensor
    """How many objects did not fit the fixed count, and became ignored regions."""


class Augmenter:
    def __init__(self, pool: Pool, params: AugmentParams) -> None:
        self.pool, self.mixup = pool, params.mixup > 0
        self.side = pool.pixels.shape[1]
        # Room for the busiest image beside a whole mosaic of average ones, or two under mixup.
        average = len(pool.boxes) / len(pool.pixels)
        ample = max(16, pool.most_boxes + math.ceil((1 + self.mixup) * TILES * average))
        self.capacity = params.max_boxes or ample
        tile = torch.arange(TILES, device=pool.pixels.device)
        self._is_first = tile == 0
        self._is_before_xy = torch.stack([tile % 2 == 0, tile < 2], 1)  # [tile, 2]

    def __call__(self, draw: Draw, side: int) -> Batch:
        """The scene is laid out at the pool's size, and then sampled at `side` pixels."""
        # Each tile maps to the output by: output = origin + zoom * (position in its own square).
        windows = self.pool.windows[draw.images]  # [batch, tile, 4]
        touching_xy = torch.where(self._is_before_xy, windows[..., 2:], windows[..., :2])
        pinned_xy = torch.where(draw.mosaic[:, None, None], touching_xy, self.side / 2)
        origin_xy = self.side * draw.centre_xy[:, None] - draw.zoom[:, None, None] * pinned_xy

        images = self._sample(draw, windows, origin_xy, side)
        labels = self._move_labels(draw, origin_xy)
        labels[0] = labels[0] * (side / self.side)
        if self.mixup:
            images = images.lerp(images.roll(1, 0), draw.mix[:, None, None, None])
            boxes, classes, objects, ignored = (tensor.roll(1, 0) for tensor in labels)
            mixed = draw.mix[:, None] > 0
            partner = boxes, classes, objects & mixed, ignored & mixed
            labels = [torch.cat(pair, 1) for pair in zip(labels, partner, strict=True)]
        images = (draw.colour / 255 @ images.flatten(2)).clamp_(0, 1).view_as(images)
        return Batch(images.contiguous(memory_format=torch.channels_last), *self._pack(*labels))

    def _sample(self, draw: Draw, windows: Tensor, origin_xy: Tensor, samples: int) -> Tensor:
        """One bilinear pass: for each output pixel, work out which tile, and where in it."""
        side = self.side
        y = (torch.arange(samples, device=windows.device) + 0.5) * (side / samples)
        x = torch.where(draw.flip[:, None], side - y, y)
        output_xy = torch.stack([x, y.expand_as(x)], 1)  # [batch, 2, side]

        # Nothing rotates, so x and y are worked out apart, for each tile: [batch, tile, 2, side]
        source = (output_xy[:, None] - origin_xy[..., None]) / draw.zoom[:, None, None, None]
        first, last = windows[..., :2, None], windows[..., 2:, None]
        inside = (source >= first) & (source <= last)
        source = source.clamp(first + 0.5, last - 0.5)  # so that no tile bleeds into its padding
        is_after = (output_xy >= side * draw.centre_xy[..., None]) & draw.mosaic[:, None, None]
        right, below = is_after[:, 0, None, :], is_after[:, 1, :, None]

        def across(x: Tensor) -> Tensor:  # [batch, tile, side] -> [batch, y, x]
            upper, lower = (torch.where(right, x[:, t + 1, None], x[:, t, None]) for t in (0, 2))
            return torch.where(below, lower, upper)

        def down(y: Tensor) -> Tensor:
            y = y[..., None]
            on_left, on_right = (torch.where(below, y[:, t + 2], y[:, t]) for t in (0, 1))
            return torch.where(right, on_right, on_left)

        # The four tiles are stacked in one tall strip, which grid_sample spans from -1 to 1.
        strip = self.pool.pixels[draw.images].flatten(1, 2).permute(0, 3, 1, 2).float()
        tile = torch.arange(TILES, device=windows.device)[:, None]
        strip_x, strip_y = source[:, :, 0] / side, (source[:, :, 1] / side + tile) / TILES
        grid = torch.stack([across(2 * strip_x - 1), down(2 * strip_y - 1)], -1)
        pixels = F.grid_sample(strip, grid, padding_mode="border", align_corners=False)
        return pixels.where((across(inside[:, :, 0]) & down(inside[:, :, 1]))[:, None], FILL)

    def _move_labels(self, draw: Draw, origin_xy: Tensor) -> list[Tensor]:
        """Boxes, classes, and masks of objects and of ignored regions: [batch, tile x box, ...]."""
        pool = self.pool
        position = torch.arange(pool.most_boxes, device=origin_xy.device)
        shown = draw.mosaic[:, None] | self._is_first
        present = (position < pool.counts[draw.images][..., None]) & shown[..., None]
        rows = (pool.starts[draw.images][..., None] + position) * present

        whole = pool.boxes[rows] * draw.zoom[:, None, None, None] + origin_xy.tile(2)[:, :, None]
        x1, y1, x2, y2 = whole.unbind(-1)
        mirrored = torch.stack([self.side - x2, y1, self.side - x1, y2], -1)
        boxes = torch.where(draw.flip[:, None, None, None], mirrored, whole).clamp(0, self.side)
        visible = area(sizes_wh(boxes))
        present = present & (visible > 0)
        objects = present & ~pool.crowd[rows] & (visible >= _MIN_VISIBLE * area(sizes_wh(whole)))
        labels = boxes, pool.classes[rows], objects, present & ~objects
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
            real=objects.gather(1, kept),
            ignored=boxes * (ignored | overflow)[..., None],
        )
        return targets, overflow.sum()
