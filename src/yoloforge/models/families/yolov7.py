"""The YOLOv7 family: ELAN backbones and a path-aggregation neck (Wang et al., 2022)."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yoloforge.config.catalogue import coarsest_stride
from yoloforge.config.schema import ArchConfig, LossParams
from yoloforge.models import layers
from yoloforge.models.decoders import BOX, CLASSES, OBJECTNESS_COLUMN, BoxDecoder
from yoloforge.models.families.base import ArchDef, BaseBackbone, BaseNeck, Family, StagedBackbone
from yoloforge.models.layers import ConvFactory, Elan, ElanDef, ExtendedElan, scale_width
from yoloforge.models.losses.base import Gains, Loss
from yoloforge.models.losses.yolov7 import Yolov7Loss
from yoloforge.models.spec import ActivationName, ModelSpec
from yoloforge.structures.boxes import from_centre

Downsample = Literal["conv", "pool", "mp-conv", "down-c"]


@dataclass(frozen=True, kw_only=True)
class Yolov7Arch(ArchDef):
    """The table that fixes a YOLOv7's layers."""

    activation: ActivationName = "silu"
    norm_eps: float = 1e-3
    implicit: bool = True
    space_to_depth: bool = False
    """Whether the stem opens by rearranging pixels, and leaves stride 4 to the first stage."""
    stem: tuple[tuple[int, int], ...]
    """The width and stride of each of the stem's 3x3 convolutions."""
    backbone: tuple[ElanDef, ...]
    backbone_down: Downsample
    spp: Literal["tiny", "csp"] = "csp"
    neck: tuple[ElanDef, ...]
    neck_down: Downsample
    e_elan: bool = False
    aux_widening: float = 2
    """How much wider than the neck's map the layer before the auxiliary head is."""

    @property
    def lead_widths(self) -> list[int]:
        return [2 * level.out for level in self.neck]

    @property
    def aux_widths(self) -> list[int]:
        return [scale_width(level.out, self.aux_widening) for level in self.neck]

    def scaled(self, model: ArchConfig) -> Self:
        """Apply compound scaling, then depth and width. Depth adds whole taps to ELAN chains."""
        compounded = self.compounded(model.compound)
        return compounded._resized(model.depth, inner=model.width, outer=model.width)

    def compounded(self, depth: float) -> Self:
        """Scale by the paper's rule: the layers between blocks widen as longer chains' joins do."""
        block = self.backbone[0]
        return self._resized(depth, inner=1, outer=block.scaled(depth, 1, 1).joined / block.joined)

    def _resized(self, depth: float, inner: float, outer: float) -> Self:
        return replace(
            self,
            stem=tuple((scale_width(out, outer), stride) for out, stride in self.stem),
            backbone=tuple(block.scaled(depth, inner, outer) for block in self.backbone),
            neck=tuple(block.scaled(depth, inner, outer) for block in self.neck),
        )


_TINY = Yolov7Arch(
    activation="leaky",
    stem=((32, 2), (64, 2)),
    backbone=tuple(ElanDef(h, h, 2, 1, 2 * h) for h in (32, 64, 128, 256)),
    backbone_down="pool",
    spp="tiny",
    neck=tuple(ElanDef(h, h, 2, 1, 2 * h) for h in (32, 64, 128)),
    neck_down="conv",
)
_BASE = Yolov7Arch(
    stem=((32, 1), (64, 2), (64, 1), (128, 2)),
    backbone=tuple(ElanDef(h, h, 4, 2, 4 * h) for h in (64, 128, 256, 256)),
    backbone_down="mp-conv",
    neck=tuple(ElanDef(h, h // 2, 4, 1, h) for h in (128, 256, 512)),
    neck_down="mp-conv",
    rep_conv="heads",
)
_X_LIGHT = replace(
    _BASE, neck=tuple(ElanDef(h, h, 4, 2, h) for h in (128, 256, 512)), rep_conv="nowhere"
)
_W6 = Yolov7Arch(
    space_to_depth=True,
    stem=((64, 1),),
    backbone=tuple(ElanDef(h, h, 4, 2, 2 * h) for h in (64, 128, 256, 384, 512)),
    backbone_down="conv",
    neck=tuple(ElanDef(h, h // 2, 4, 1, h) for h in (128, 256, 384, 512)),
    neck_down="conv",
)
_E6_LIGHT = replace(_W6, backbone_down="down-c", neck_down="down-c")

ARCHITECTURES = {
    "yolov7-tiny": _TINY,
    "yolov7": _BASE,
    "yolov7-x": _X_LIGHT.compounded(1.5),
    "yolov7-w6": replace(_W6, aux_widening=2.5),
    "yolov7-e6": _E6_LIGHT.compounded(1.5),
    "yolov7-d6": _E6_LIGHT.compounded(2),
    "yolov7-e6e": replace(_E6_LIGHT.compounded(1.5), e_elan=True),
}


def _downsample(kind: Downsample, inputs: int, out: int, convs: ConvFactory) -> nn.Module:
    match kind:
        case "conv":
            return convs.conv(inputs, out, 3, stride=2)
        case "pool":
            return nn.MaxPool2d(2)
        case "mp-conv":
            return layers.MPConv(inputs, out, convs)
        case "down-c":
            return layers.DownC(inputs, out, convs)


def _elan(inputs: int, block: ElanDef, arch: Yolov7Arch) -> nn.Module:
    return (ExtendedElan if arch.e_elan else Elan)(inputs, block, arch.convs)


class Backbone(StagedBackbone):
    """YOLOv7's backbone, which gives the maps from stride 8 on."""

    def __init__(self, arch: Yolov7Arch) -> None:
        super().__init__()
        self.stem = nn.Sequential()
        width = 3
        if arch.space_to_depth:
            self.stem.append(layers.SpaceToDepth())
            width *= 4
        for out, stride in arch.stem:
            self.stem.append(arch.convs.conv(width, out, 3, stride))
            width = out
        self.stages = nn.ModuleList()
        for stage in arch.backbone:
            if self.stages or arch.space_to_depth:
                inputs = stage.out if arch.space_to_depth else width
                down = _downsample(arch.backbone_down, width, inputs, arch.convs)
                self.stages.append(nn.Sequential(down, _elan(inputs, stage, arch)))
            else:
                self.stages.append(_elan(width, stage, arch))
            width = stage.out
        self.widths = [stage.out for stage in arch.backbone[1:]]


class TopDown(nn.Module):
    """One top-down step of the neck, which merges a coarser map into a backbone map."""

    def __init__(self, lateral: int, level: int, arch: Yolov7Arch) -> None:
        super().__init__()
        block, coarser = arch.neck[level : level + 2]
        self.reduce = arch.convs.conv(coarser.out, block.out, 1)
        self.lateral = arch.convs.conv(lateral, block.out, 1)
        self.elan = _elan(2 * block.out, block, arch)

    def forward(self, lateral: Tensor, coarser: Tensor) -> tuple[Tensor, Tensor]:
        """Return the merged map, and the part of it that a partial auxiliary head reads."""
        upsampled = F.interpolate(self.reduce(coarser), scale_factor=2.0)
        joined = torch.cat([self.lateral(lateral), upsampled], 1)
        if isinstance(self.elan, ExtendedElan):
            part = self.elan.second(joined)
            return self.elan.first(joined) + part, part
        whole = self.elan(joined)
        return whole, whole


class BottomUp(nn.Module):
    """One bottom-up step of the neck, which merges a finer map into a top-down map."""

    def __init__(self, finer: ElanDef, block: ElanDef, arch: Yolov7Arch) -> None:
        super().__init__()
        self.down = _downsample(arch.neck_down, finer.out, block.out, arch.convs)
        self.elan = _elan(2 * block.out, block, arch)

    def forward(self, finer: Tensor, lateral: Tensor) -> Tensor:
        return self.elan(torch.cat([self.down(finer), lateral], 1))


class Neck(BaseNeck):
    """YOLOv7's PAN. The lead head reads its bottom-up maps, and the auxiliary one its top-down."""

    def __init__(self, widths: list[int], arch: Yolov7Arch, partial_aux: bool) -> None:
        super().__init__()
        spp = layers.TinySpp if arch.spp == "tiny" else layers.SPPCSPC
        self.spp = spp(widths[-1], arch.neck[-1].out, arch.convs)
        self.top_down = nn.ModuleList(
            TopDown(widths[level], level, arch) for level in reversed(range(len(widths) - 1))
        )
        self.bottom_up = nn.ModuleList(BottomUp(*pair, arch) for pair in pairwise(arch.neck))
        self.partial_aux = partial_aux
        self.lead_widths = self.aux_widths = [level.out for level in arch.neck]

    def forward(self, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        top_down = [self.spp(maps[-1])]
        parts = top_down.copy()
        for merge, lateral in zip(self.top_down, reversed(maps[:-1]), strict=True):
            whole, part = merge(lateral, top_down[0])
            top_down = [whole, *top_down]
            parts = [part, *parts]
        bottom_up = top_down[:1]
        for merge, lateral in zip(self.bottom_up, top_down[1:], strict=True):
            bottom_up.append(merge(bottom_up[-1], lateral))
        return bottom_up, parts if self.partial_aux else top_down


class Yolov7Decoder(BoxDecoder):
    """YOLOv7's decoding: a centre reaches half a cell beyond its own, and classes are sigmoids."""

    def boxes(self, logits: Tensor, slots: Tensor | None = None) -> Tensor:
        cell_xy, stride, anchor_wh = self.priors(slots)
        offset_xy, root_scale_wh = (2 * logits[..., BOX].sigmoid()).split(2, -1)
        return from_centre((cell_xy + offset_xy - 0.5) * stride, root_scale_wh.square() * anchor_wh)

    def scores(self, logits: Tensor) -> Tensor:
        objectness = logits[..., OBJECTNESS_COLUMN].sigmoid()
        classes = logits[..., CLASSES]
        is_trained = classes.shape[-1] > 1  # The loss has no class term for a single class.
        return objectness * classes.sigmoid() if is_trained else objectness


class Yolov7(Family[Yolov7Arch]):
    """The family of the seven YOLOv7 models."""

    architectures = ARCHITECTURES

    def backbone(self, spec: ModelSpec) -> BaseBackbone:
        return Backbone(self.arch(spec))

    def neck(self, spec: ModelSpec, widths: list[int]) -> BaseNeck:
        return Neck(widths, self.arch(spec), spec.partial_aux)

    def decoder(self, spec: ModelSpec, height: int, width: int) -> BoxDecoder:
        return Yolov7Decoder(spec.anchors, spec.strides, height, width)

    def loss(self, spec: ModelSpec, params: LossParams, decoder: BoxDecoder) -> Loss:
        if params.per_level:
            # The release states its gains for 3 levels, 640 px and 80 classes, and scales them.
            stated = Gains.of(params, box=0.05, objectness=1, classes=0.5)
            levels = 3 / len(spec.strides)
            gains = stated._replace(
                box=stated.box * levels,
                objectness=stated.objectness * levels * (spec.resolution / 640) ** 2,
                classes=stated.classes * levels * len(spec.classes) / 80,
            )
        else:
            gains = Gains.of(params, box=1, objectness=0.25, classes=0.06)
        assigner = params.assigner_for(spec.head)
        return Yolov7Loss(decoder, assigner, gains, params.per_level, params.label_smoothing)

    def paper_recipe(self, model: ArchConfig, batch: int) -> dict[str, Any]:
        is_tiny = model.name == "yolov7-tiny"
        has_four_levels = coarsest_stride(model.name) > 32
        return {
            "epochs": 300,
            # The release sums the gradients of 64 images, where a step here takes its batch's mean.
            "lr": round(0.01 * batch, 8),
            "weight_decay": 0.0005 / 64,
            "momentum": 0.937,
            "schedule": "yolov7",
            "final_lr_factor": 0.01 if is_tiny else 0.2 if has_four_levels else 0.1,
            "augment": {
                "mosaic": 1.0,
                "mixup": 0.05 if is_tiny else 0.15,
                "zoom": 0.5 if is_tiny else 0.9,
                "shift": 0.1 if is_tiny else 0.2,
                "hue": 0.015,
                "saturation": 0.7,
                "brightness": 0.4,
            },
            "loss": {
                "assigner": "simota-shared",
                "per_level": True,
                "box": 0.05,
                "objectness": 1.0 if is_tiny else 0.7,
                "classes": 0.5 if is_tiny else 0.3,
            },
        }
