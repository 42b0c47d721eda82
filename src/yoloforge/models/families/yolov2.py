"""The YOLOv2 family: Darknet-19, a passthrough and the region loss (Redmon and Farhadi, 2017)."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from yoloforge.config.catalogue import input_sides
from yoloforge.config.schema import ArchConfig, LossParams
from yoloforge.models.decoders import BOX, CLASSES, OBJECTNESS_COLUMN, BoxDecoder
from yoloforge.models.families.base import ArchDef, BaseBackbone, BaseNeck, Family
from yoloforge.models.layers import SpaceToDepth, scale_count, scale_width
from yoloforge.models.losses.base import Gains, Loss
from yoloforge.models.losses.yolov2 import RegionLoss
from yoloforge.models.spec import ModelSpec
from yoloforge.structures.boxes import from_centre


@dataclass(frozen=True, kw_only=True)
class Yolov2Arch(ArchDef):
    """The table that fixes a YOLOv2's layers."""

    stages: tuple[tuple[int, int], ...]
    """Each stage's width, and its number of bottlenecks: a narrow 1x1 layer, then a 3x3."""
    passthrough: int
    """The width of the stride-16 map before it is moved into the channels."""

    @property
    def lead_widths(self) -> list[int]:
        return [self.stages[-1][0]]

    @property
    def aux_widths(self) -> list[int]:
        return [self.stages[-2][0]]

    def scaled(self, model: ArchConfig) -> Self:
        stages = tuple(
            (scale_width(width, model.width), scale_count(bottlenecks, model.depth))
            for width, bottlenecks in self.stages
        )
        return replace(self, stages=stages, passthrough=scale_width(self.passthrough, model.width))


ARCHITECTURES = {
    "yolov2": Yolov2Arch(
        activation="leaky",
        norm_eps=1e-5,
        stages=((32, 0), (64, 0), (128, 1), (256, 1), (512, 2), (1024, 2)),
        passthrough=64,
    )
}


class Darknet19(BaseBackbone):
    """YOLOv2's backbone, which gives the maps at strides 16 and 32."""

    def __init__(self, arch: Yolov2Arch) -> None:
        super().__init__()
        convs = arch.convs
        self.stages = nn.ModuleList()
        inputs = 3
        for width, bottlenecks in arch.stages:
            stage = nn.Sequential(nn.MaxPool2d(2)) if self.stages else nn.Sequential()
            stage.append(convs.conv(inputs, width, 3))
            for _ in range(bottlenecks):
                stage.extend([convs.conv(width, width // 2, 1), convs.conv(width // 2, width, 3)])
            self.stages.append(stage)
            inputs = width
        self.widths = [width for width, _ in arch.stages[-2:]]

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[-2:]


class DarknetReorg(nn.Module):
    """Darknet's stand-in for `SpaceToDepth`, which puts half the values in the wrong row."""

    def forward(self, x: Tensor) -> Tensor:
        _, channels, rows, columns = x.shape
        patches = x.reshape(-1, channels // 4, rows, 2, columns, 2).permute(0, 3, 5, 1, 2, 4)
        return patches.reshape(-1, 4 * channels, rows // 2, columns // 2)


class Passthrough(BaseNeck):
    """YOLOv2's neck. The lead head reads both maps joined, and the auxiliary one the coarser."""

    def __init__(self, widths: list[int], arch: Yolov2Arch, darknet_reorg: bool) -> None:
        super().__init__()
        convs = arch.convs
        fine, coarse = widths
        self.coarse = nn.Sequential(convs.conv(coarse, coarse, 3), convs.conv(coarse, coarse, 3))
        self.fine = nn.Sequential(
            convs.conv(fine, arch.passthrough, 1),
            DarknetReorg() if darknet_reorg else SpaceToDepth(),
        )
        self.lead_widths = [4 * arch.passthrough + coarse]
        self.aux_widths = [coarse]

    def forward(self, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        fine, coarse = maps
        return [torch.cat([self.fine(fine), self.coarse(coarse)], 1)], [coarse]


class Yolov2Decoder(BoxDecoder):
    """Direct location prediction: a centre stays in its cell. Classes share one softmax."""

    def boxes(self, logits: Tensor, slots: Tensor | None = None) -> Tensor:
        cell_xy, stride, anchor_wh = self.priors(slots)
        offset_xy, log_scale_wh = logits[..., BOX].split(2, -1)
        # A side of twice the input's already spans it, wherever the centre is.
        size_wh = (anchor_wh * log_scale_wh.exp()).clamp(max=2 * max(self.height, self.width))
        return from_centre((cell_xy + offset_xy.sigmoid()) * stride, size_wh)

    def scores(self, logits: Tensor) -> Tensor:
        return logits[..., OBJECTNESS_COLUMN].sigmoid() * logits[..., CLASSES].softmax(-1)


class Yolov2(Family[Yolov2Arch]):
    """The family of YOLOv2."""

    architectures = ARCHITECTURES

    def backbone(self, spec: ModelSpec) -> BaseBackbone:
        return Darknet19(self.arch(spec))

    def neck(self, spec: ModelSpec, widths: list[int]) -> BaseNeck:
        return Passthrough(widths, self.arch(spec), spec.darknet_reorg)

    def decoder(self, spec: ModelSpec, height: int, width: int) -> BoxDecoder:
        return Yolov2Decoder(spec.anchors, spec.strides, height, width)

    def loss(self, spec: ModelSpec, params: LossParams, decoder: BoxDecoder) -> Loss:
        gains = Gains.of(params, box=1, objectness=1, classes=1)
        return RegionLoss(decoder, params.assigner_for(spec.head), gains)

    def paper_recipe(self, model: ArchConfig, batch: int) -> dict[str, Any]:
        return {
            "epochs": 160,
            "lr": round(0.001 * batch / 64, 8),
            "weight_decay": 0.0005,
            "momentum": 0.9,
            "schedule": "yolov2",
            "final_lr_factor": 0.01,
            "augment": {
                "mosaic": 0.0,
                "mixup": 0.0,
                "zoom": 0.3,
                "shift": 0.15,
                "hue": 0.1,
                "saturation": 0.5,
                "brightness": 0.5,
                "multi_scale": 0.25 if len(input_sides(model, 0.25)) > 1 else 0.0,
            },
        }
