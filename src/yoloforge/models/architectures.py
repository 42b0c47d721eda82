"""The published models as tables of widths, and the ways in which they scale."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

from yoloforge.config.catalogue import ModelName
from yoloforge.config.schema import RepConvPlaces

Anchors = tuple[tuple[tuple[float, float], ...], ...]
"""Width and height of each anchor on each level, finest level first."""

ActivationName = Literal["leaky", "silu"]
Downsample = Literal["conv", "pool", "pool-and-conv", "pool-and-wide-conv"]


def scale_width(channels: int, factor: float) -> int:
    return math.ceil(round(channels * factor, 6) / 8) * 8


def _scale_count(count: int, factor: float) -> int:
    return math.floor(count * factor + 0.5)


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

    @property
    def joined(self) -> int:
        return 2 * self.entry + self.chain * self.length // self.tap_every

    def scaled(self, depth: float, inner: float, outer: float) -> "ElanPlan":
        return ElanPlan(
            entry=scale_width(self.entry, inner),
            chain=scale_width(self.chain, inner),
            length=max(1, _scale_count(self.length // self.tap_every, depth)) * self.tap_every,
            tap_every=self.tap_every,
            out=scale_width(self.out, outer),
        )


@dataclass(frozen=True, kw_only=True)
class _ArchDef:
    strides: tuple[int, ...]
    """Of the levels that detect."""
    activation: ActivationName
    norm_eps: float
    rep_conv: RepConvPlaces = "nowhere"
    implicit: bool


@dataclass(frozen=True, kw_only=True)
class Yolov7Arch(_ArchDef):
    """All that fixes a YOLOv7's layers. Equal blueprints build equal networks."""

    strides: tuple[int, ...] = (8, 16, 32)
    activation: ActivationName = "silu"
    norm_eps: float = 1e-3
    implicit: bool = True
    space_to_depth: bool = False
    """Whether the stem opens by rearranging pixels, and leaves stride 4 to the first stage."""
    stem: tuple[tuple[int, int], ...]
    """Width and stride of each 3x3 convolution."""
    backbone: tuple[ElanPlan, ...]
    backbone_down: Downsample
    spp: Literal["tiny", "csp"] = "csp"
    neck: tuple[ElanPlan, ...]
    neck_down: Downsample
    e_elan: bool = False
    aux_widening: float = 2

    @property
    def lead_widths(self) -> list[int]:
        """Of the layer before each level's head."""
        return [2 * level.out for level in self.neck]

    @property
    def aux_widths(self) -> list[int]:
        return [scale_width(level.out, self.aux_widening) for level in self.neck]

    def scaled(self, depth: float, width: float) -> Self:
        """Depth lengthens each ELAN chain by whole taps. Widths round up to a multiple of 8."""
        return self._resized(depth, inner=width, outer=width)

    def compounded(self, depth: float) -> Self:
        """The paper's rule: longer chains join more maps, and the layers between blocks follow."""
        block = self.backbone[0]
        return self._resized(depth, inner=1, outer=block.scaled(depth, 1, 1).joined / block.joined)

    def _resized(self, depth: float, inner: float, outer: float) -> Self:
        return replace(
            self,
            stem=tuple((scale_width(out, outer), stride) for out, stride in self.stem),
            backbone=tuple(plan.scaled(depth, inner, outer) for plan in self.backbone),
            neck=tuple(plan.scaled(depth, inner, outer) for plan in self.neck),
        )


@dataclass(frozen=True, kw_only=True)
class Yolov2Arch(_ArchDef):
    """All that fixes a YOLOv2's layers."""

    strides: tuple[int, ...] = (32,)
    activation: ActivationName = "leaky"
    norm_eps: float = 1e-5
    implicit: bool = False
    stages: tuple[tuple[int, int], ...] = (
        (32, 0),
        (64, 0),
        (128, 1),
        (256, 1),
        (512, 2),
        (1024, 2),
    )
    """Each stage's width, and how often it narrows by a 1x1 layer and widens again by a 3x3."""
    passthrough: int = 64

    @property
    def lead_widths(self) -> list[int]:
        return [self.stages[-1][0]]

    @property
    def aux_widths(self) -> list[int]:
        return [self.stages[-2][0]]

    def scaled(self, depth: float, width: float) -> Self:
        stages = tuple((scale_width(w, width), _scale_count(n, depth)) for w, n in self.stages)
        return replace(self, stages=stages, passthrough=scale_width(self.passthrough, width))


ArchDef = Yolov7Arch | Yolov2Arch


@dataclass(frozen=True)
class PublishedModel:
    """A model as it was published."""

    arch: ArchDef
    resolution: int
    anchors: Anchors
    """In pixels of an input of that resolution."""
    aux: bool = False


def from_cells(*cells: float) -> Anchors:
    """YOLOv2's anchors from Darknet's list of widths and heights, which counts in cells."""
    pixels = [round(32 * side, 4) for side in cells]
    return (tuple(zip(pixels[::2], pixels[1::2], strict=True)),)


_TINY_ANCHORS = (
    ((10, 13), (16, 30), (33, 23)),
    ((30, 61), (62, 45), (59, 119)),
    ((116, 90), (156, 198), (373, 326)),
)
_BASE_ANCHORS = (
    ((12, 16), (19, 36), (40, 28)),
    ((36, 75), (76, 55), (72, 146)),
    ((142, 110), (192, 243), (459, 401)),
)
_P6_ANCHORS = (
    ((19, 27), (44, 40), (38, 94)),
    ((96, 68), (86, 152), (180, 137)),
    ((140, 301), (303, 264), (238, 542)),
    ((436, 615), (739, 380), (925, 792)),
)
_VOC_ANCHORS = from_cells(
    1.3221, 1.73145, 3.19275, 4.00944, 5.05587, 8.09892, 9.47112, 4.84053, 11.2364, 10.0071
)

_TINY = Yolov7Arch(
    activation="leaky",
    stem=((32, 2), (64, 2)),
    backbone=tuple(ElanPlan(h, h, 2, 1, 2 * h) for h in (32, 64, 128, 256)),
    backbone_down="pool",
    spp="tiny",
    neck=tuple(ElanPlan(h, h, 2, 1, 2 * h) for h in (32, 64, 128)),
    neck_down="conv",
)
_BASE = Yolov7Arch(
    stem=((32, 1), (64, 2), (64, 1), (128, 2)),
    backbone=tuple(ElanPlan(h, h, 4, 2, 4 * h) for h in (64, 128, 256, 256)),
    backbone_down="pool-and-conv",
    neck=tuple(ElanPlan(h, h // 2, 4, 1, h) for h in (128, 256, 512)),
    neck_down="pool-and-conv",
    rep_conv="heads",
)
_X_LIGHT = replace(
    _BASE, neck=tuple(ElanPlan(h, h, 4, 2, h) for h in (128, 256, 512)), rep_conv="nowhere"
)
_W6 = Yolov7Arch(
    strides=(8, 16, 32, 64),
    space_to_depth=True,
    stem=((64, 1),),
    backbone=tuple(ElanPlan(h, h, 4, 2, 2 * h) for h in (64, 128, 256, 384, 512)),
    backbone_down="conv",
    neck=tuple(ElanPlan(h, h // 2, 4, 1, h) for h in (128, 256, 384, 512)),
    neck_down="conv",
)
_E6_LIGHT = replace(_W6, backbone_down="pool-and-wide-conv", neck_down="pool-and-wide-conv")

PUBLISHED: dict[ModelName, PublishedModel] = {
    "yolov7-tiny": PublishedModel(_TINY, 640, _TINY_ANCHORS),
    "yolov7": PublishedModel(_BASE, 640, _BASE_ANCHORS),
    "yolov7-x": PublishedModel(_X_LIGHT.compounded(1.5), 640, _BASE_ANCHORS),
    "yolov7-w6": PublishedModel(replace(_W6, aux_widening=2.5), 1280, _P6_ANCHORS, aux=True),
    "yolov7-e6": PublishedModel(_E6_LIGHT.compounded(1.5), 1280, _P6_ANCHORS, aux=True),
    "yolov7-d6": PublishedModel(_E6_LIGHT.compounded(2), 1280, _P6_ANCHORS, aux=True),
    "yolov7-e6e": PublishedModel(
        replace(_E6_LIGHT.compounded(1.5), e_elan=True), 1280, _P6_ANCHORS, aux=True
    ),
    "yolov2": PublishedModel(Yolov2Arch(), 416, _VOC_ANCHORS),
}


def rescaled(anchors: Anchors, made_for: int, resolution: int) -> Anchors:
    scale = resolution / made_for
    return tuple(
        tuple((round(w * scale, 3), round(h * scale, 3)) for w, h in level) for level in anchors
    )
