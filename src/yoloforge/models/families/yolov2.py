"""YOLOv2's backbone, Darknet-19, and its passthrough (Redmon and Farhadi, 2017)."""

import torch
from torch import Tensor, nn

from yoloforge.models.architectures import Yolov2Arch
from yoloforge.models.layers import ConvFactory, SpaceToDepth


class Darknet19(nn.Module):
    """Images -> the maps at strides 16 and 32."""

    def __init__(self, plan: Yolov2Arch, convs: ConvFactory) -> None:
        super().__init__()
        self.stages, inputs = nn.ModuleList(), 3
        for width, bottlenecks in plan.stages:
            stage = nn.Sequential(nn.MaxPool2d(2)) if self.stages else nn.Sequential()
            stage.append(convs.conv(inputs, width, 3))
            for _ in range(bottlenecks):
                stage.extend([convs.conv(width, width // 2, 1), convs.conv(width // 2, width, 3)])
            self.stages.append(stage)
            inputs = width
        self.widths = [width for width, _ in plan.stages[-2:]]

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


class Passthrough(nn.Module):
    """Backbone maps -> both joined for the lead head, and the coarser for the auxiliary one."""

    def __init__(
        self, widths: list[int], plan: Yolov2Arch, convs: ConvFactory, darknet_reorg: bool
    ) -> None:
        super().__init__()
        fine, coarse = widths
        self.coarse = nn.Sequential(convs.conv(coarse, coarse, 3), convs.conv(coarse, coarse, 3))
        self.fine = nn.Sequential(
            convs.conv(fine, plan.passthrough, 1),
            DarknetReorg() if darknet_reorg else SpaceToDepth(),
        )
        self.lead_widths, self.aux_widths = [4 * plan.passthrough + coarse], [coarse]

    def forward(self, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        fine, coarse = maps
        return [torch.cat([self.fine(fine), self.coarse(coarse)], 1)], [coarse]
