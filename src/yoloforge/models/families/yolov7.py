"""YOLOv7's backbone and path-aggregation neck (Wang, Bochkovskiy and Liao, 2022)."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yoloforge.models import layers
from yoloforge.models.architectures import Downsample, ElanPlan, Yolov7Arch
from yoloforge.models.layers import ConvFactory, Elan, ExtendedElan


def _downsample(kind: Downsample, inputs: int, out: int, convs: ConvFactory) -> nn.Module:
    match kind:
        case "conv":
            return convs.conv(inputs, out, 3, stride=2)
        case "pool":
            return nn.MaxPool2d(2)
        case "pool-and-conv":
            return layers.MPConv(inputs, out, convs)
        case "pool-and-wide-conv":
            return layers.DownC(inputs, out, convs)


def _elan(inputs: int, block: ElanPlan, plan: Yolov7Arch, convs: ConvFactory) -> nn.Module:
    return (ExtendedElan if plan.e_elan else Elan)(inputs, block, convs)


class Backbone(nn.Module):
    """Images -> the maps from stride 8 on."""

    def __init__(self, plan: Yolov7Arch, convs: ConvFactory) -> None:
        super().__init__()
        self.stem, width = nn.Sequential(), 3
        if plan.space_to_depth:
            self.stem.append(layers.SpaceToDepth())
            width *= 4
        for out, stride in plan.stem:
            self.stem.append(convs.conv(width, out, 3, stride))
            width = out
        self.stages = nn.ModuleList()
        for stage in plan.backbone:
            if self.stages or plan.space_to_depth:
                inputs = stage.out if plan.space_to_depth else width
                down = _downsample(plan.backbone_down, width, inputs, convs)
                self.stages.append(nn.Sequential(down, _elan(inputs, stage, plan, convs)))
            else:
                self.stages.append(_elan(width, stage, plan, convs))
            width = stage.out
        self.widths = [stage.out for stage in plan.backbone[1:]]

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[2:]


class TopDown(nn.Module):
    """Merges a coarser map into a backbone map. Also gives the part that partial aux reads."""

    def __init__(self, lateral: int, level: int, plan: Yolov7Arch, convs: ConvFactory) -> None:
        super().__init__()
        block, coarser = plan.neck[level : level + 2]
        self.reduce = convs.conv(coarser.out, block.out, 1)
        self.lateral = convs.conv(lateral, block.out, 1)
        self.elan = _elan(2 * block.out, block, plan, convs)

    def forward(self, lateral: Tensor, coarser: Tensor) -> tuple[Tensor, Tensor]:
        enlarged = F.interpolate(self.reduce(coarser), scale_factor=2.0)
        joined = torch.cat([self.lateral(lateral), enlarged], 1)
        if isinstance(self.elan, ExtendedElan):
            part = self.elan.second(joined)
            return self.elan.first(joined) + part, part
        whole = self.elan(joined)
        return whole, whole


class BottomUp(nn.Module):
    """Merges a finer map into a top-down map."""

    def __init__(
        self, finer: ElanPlan, block: ElanPlan, plan: Yolov7Arch, convs: ConvFactory
    ) -> None:
        super().__init__()
        self.down = _downsample(plan.neck_down, finer.out, block.out, convs)
        self.elan = _elan(2 * block.out, block, plan, convs)

    def forward(self, finer: Tensor, lateral: Tensor) -> Tensor:
        return self.elan(torch.cat([self.down(finer), lateral], 1))


class Neck(nn.Module):
    """Backbone maps -> bottom-up maps for the lead head, and top-down ones for the auxiliary."""

    def __init__(
        self, widths: list[int], plan: Yolov7Arch, convs: ConvFactory, partial_aux: bool
    ) -> None:
        super().__init__()
        spp = layers.TinySpp if plan.spp == "tiny" else layers.SPPCSPC
        self.spp = spp(widths[-1], plan.neck[-1].out, convs)
        self.top_down = nn.ModuleList(
            TopDown(widths[level], level, plan, convs) for level in reversed(range(len(widths) - 1))
        )
        self.bottom_up = nn.ModuleList(BottomUp(*pair, plan, convs) for pair in pairwise(plan.neck))
        self.partial_aux = partial_aux
        self.lead_widths = self.aux_widths = [level.out for level in plan.neck]

    def forward(self, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        top_down = [self.spp(maps[-1])]
        parts = top_down.copy()
        for merge, lateral in zip(self.top_down, reversed(maps[:-1]), strict=True):
            whole, part = merge(lateral, top_down[0])
            top_down, parts = [whole, *top_down], [part, *parts]
        bottom_up = top_down[:1]
        for merge, lateral in zip(self.bottom_up, top_down[1:], strict=True):
            bottom_up.append(merge(bottom_up[-1], lateral))
        return bottom_up, parts if self.partial_aux else top_down
