"""The published YOLOv7 models as tables of widths, and how depth and width scale them."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from yoloforge.config import ModelName

Anchors = tuple[tuple[tuple[float, float], ...], ...]
"""Width and height of each anchor on each level, finest level first."""

STRIDES = (8, 16, 32)
STOCK_RESOLUTION = 640
"""The input side for which the stock anchors were made."""

Downsample = Literal["conv", "pool", "pool-and-conv"]


def _scale_width(channels: int, factor: float) -> int:
    return math.ceil(round(channels * factor, 6) / 8) * 8


@dataclass(frozen=True)
class ElanPlan:
    """The sizes of one ELAN block."""

    entry: int
    """Width of the two 1x1 convolutions that open the block."""
    chain: int
    """Width of the chain of 3x3 convolutions."""
    length: int
    tap_every: int
    out: int

    def scaled(self, depth: float, width: float) -> "ElanPlan":
        taps = max(1, math.floor(self.length / self.tap_every * depth + 0.5))
        return ElanPlan(
            entry=_scale_width(self.entry, width),
            chain=_scale_width(self.chain, width),
            length=taps * self.tap_every,
            tap_every=self.tap_every,
            out=_scale_width(self.out, width),
        )


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """All that fixes a network's layers. Equal blueprints build equal networks."""

    activation: Literal["leaky", "silu"]
    stem: tuple[tuple[int, int], ...]
    """Width and stride of each 3x3 convolution, down to stride 4."""
    backbone: tuple[ElanPlan, ...]
    backbone_down: Downsample
    spp: Literal["tiny", "csp"]
    neck: tuple[ElanPlan, ...]
    neck_down: Downsample
    rep_conv: bool
    stock_anchors: Anchors

    def scaled(self, depth: float, width: float) -> "Blueprint":
        """Depth lengthens each ELAN chain by whole taps. Widths round up to a multiple of 8."""
        return replace(
            self,
            stem=tuple((_scale_width(out, width), stride) for out, stride in self.stem),
            backbone=tuple(plan.scaled(depth, width) for plan in self.backbone),
            neck=tuple(plan.scaled(depth, width) for plan in self.neck),
        )


FAMILIES: dict[ModelName, Blueprint] = {
    "yolov7-tiny": Blueprint(
        activation="leaky",
        stem=((32, 2), (64, 2)),
        backbone=tuple(ElanPlan(h, h, 2, 1, 2 * h) for h in (32, 64, 128, 256)),
        backbone_down="pool",
        spp="tiny",
        neck=tuple(ElanPlan(h, h, 2, 1, 2 * h) for h in (32, 64, 128)),
        neck_down="conv",
        rep_conv=False,
        stock_anchors=(
            ((10, 13), (16, 30), (33, 23)),
            ((30, 61), (62, 45), (59, 119)),
            ((116, 90), (156, 198), (373, 326)),
        ),
    ),
    "yolov7": Blueprint(
        activation="silu",
        stem=((32, 1), (64, 2), (64, 1), (128, 2)),
        backbone=tuple(ElanPlan(h, h, 4, 2, 4 * h) for h in (64, 128, 256, 256)),
        backbone_down="pool-and-conv",
        spp="csp",
        neck=tuple(ElanPlan(h, h // 2, 4, 1, h) for h in (128, 256, 512)),
        neck_down="pool-and-conv",
        rep_conv=True,
        stock_anchors=(
            ((12, 16), (19, 36), (40, 28)),
            ((36, 75), (76, 55), (72, 146)),
            ((142, 110), (192, 243), (459, 401)),
        ),
    ),
}
