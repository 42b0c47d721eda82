"""The YOLOX family: a CSP backbone and neck, and a decoupled head (Ge et al., 2021)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yoloforge.config.schema import ArchConfig, LossParams
from yoloforge.models.decoders import BOX, CLASSES, OBJECTNESS_COLUMN, BoxDecoder, PointDecoder
from yoloforge.models.families.base import ArchDef, BaseBackbone, BaseNeck, Family, StagedBackbone
from yoloforge.models.heads import log_prior, output_layer
from yoloforge.models.layers import SpaceToDepth, max_pyramid, scale_count, scale_width
from yoloforge.models.losses.base import Gains, Loss
from yoloforge.models.losses.yolox import YoloxLoss
from yoloforge.models.spec import ActivationName, ModelSpec
from yoloforge.structures.boxes import from_centre

_MAX_LOG_CELLS = 8.0
"""The cap on the log of a box's side in cells, which keeps its exponential finite."""


@dataclass(frozen=True, kw_only=True)
class YoloxArch(ArchDef):
    """The table that fixes a YOLOX's layers."""

    activation: ActivationName = "silu"
    norm_eps: float = 1e-3
    stem: int
    """The width of the stem. Each of the four stages doubles it."""
    bottlenecks: int
    """The bottlenecks in a CSP block. The backbone's two middle stages have three times as many."""
    separable: bool = False
    """Whether each 3x3 after the stem is a depthwise one followed by a 1x1."""

    @property
    def lead_widths(self) -> list[int]:
        return [4 * self.stem] * 3

    def scaled(self, model: ArchConfig) -> Self:
        return replace(
            self,
            stem=scale_width(self.stem, model.width),
            bottlenecks=max(1, scale_count(self.bottlenecks, model.depth)),
        )

    def conv3x3(self, inputs: int, out: int, stride: int = 1) -> nn.Module:
        """Build a 3x3 convolution, in its separable form if the model has that."""
        if not self.separable:
            return self.convs.conv(inputs, out, 3, stride)
        depthwise = self.convs.conv(inputs, inputs, 3, stride, groups=inputs)
        return nn.Sequential(depthwise, self.convs.conv(inputs, out, 1))


ARCHITECTURES = {
    "yolox-nano": YoloxArch(stem=16, bottlenecks=1, separable=True),
    "yolox-tiny": YoloxArch(stem=24, bottlenecks=1),
    "yolox-s": YoloxArch(stem=32, bottlenecks=1),
    "yolox-m": YoloxArch(stem=48, bottlenecks=2),
}


class Csp(nn.Module):
    """A cross-stage partial block: a chain of bottlenecks, joined with a bypass."""

    def __init__(self, inputs: int, out: int, count: int, arch: YoloxArch, residual: bool) -> None:
        super().__init__()
        half = out // 2
        self.residual = residual
        self.entry = arch.convs.conv(inputs, half, 1)
        self.bypass = arch.convs.conv(inputs, half, 1)
        self.chain = nn.ModuleList(
            nn.Sequential(arch.convs.conv(half, half, 1), arch.conv3x3(half, half))
            for _ in range(count)
        )
        self.merge = arch.convs.conv(out, out, 1)

    def forward(self, x: Tensor) -> Tensor:
        y = self.entry(x)
        for bottleneck in self.chain:
            y = y + bottleneck(y) if self.residual else bottleneck(y)
        return self.merge(torch.cat([y, self.bypass(x)], 1))


class Spp(nn.Module):
    """Spatial pyramid pooling between two 1x1 convolutions."""

    def __init__(self, width: int, arch: YoloxArch) -> None:
        super().__init__()
        self.before = arch.convs.conv(width, width // 2, 1)
        self.after = arch.convs.conv(2 * width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.after(torch.cat(max_pyramid(self.before(x)), 1))


class Backbone(StagedBackbone):
    """CSPDarknet, which gives the maps at strides 8, 16 and 32."""

    def __init__(self, arch: YoloxArch) -> None:
        super().__init__()
        self.stem = nn.Sequential(SpaceToDepth(), arch.convs.conv(12, arch.stem, 3))
        self.stages = nn.ModuleList()
        widths = [arch.stem * factor for factor in (1, 2, 4, 8, 16)]
        for (inputs, out), repeats in zip(pairwise(widths), (1, 3, 3, 1), strict=True):
            is_last = out == widths[-1]
            stage = nn.Sequential(arch.conv3x3(inputs, out, stride=2))
            if is_last:
                stage.append(Spp(out, arch))
            stage.append(Csp(out, out, repeats * arch.bottlenecks, arch, residual=not is_last))
            self.stages.append(stage)
        self.widths = widths[2:]


class TopDown(nn.Module):
    """One top-down step of the neck, which merges a coarser map into a backbone map."""

    def __init__(self, finer: int, coarser: int, arch: YoloxArch) -> None:
        super().__init__()
        self.reduce = arch.convs.conv(coarser, finer, 1)
        self.csp = Csp(2 * finer, finer, arch.bottlenecks, arch, residual=False)

    def forward(self, lateral: Tensor, coarser: Tensor) -> tuple[Tensor, Tensor]:
        """Return the merged map, and the reduced coarser one, which the bottom-up path reads."""
        reduced = self.reduce(coarser)
        upsampled = F.interpolate(reduced, scale_factor=2.0)
        return self.csp(torch.cat([upsampled, lateral], 1)), reduced


class BottomUp(nn.Module):
    """One bottom-up step of the neck, which merges a finer map into a reduced top-down map."""

    def __init__(self, finer: int, coarser: int, arch: YoloxArch) -> None:
        super().__init__()
        self.down = arch.conv3x3(finer, finer, stride=2)
        self.csp = Csp(2 * finer, coarser, arch.bottlenecks, arch, residual=False)

    def forward(self, finer: Tensor, lateral: Tensor) -> Tensor:
        return self.csp(torch.cat([self.down(finer), lateral], 1))


class Neck(BaseNeck):
    """YOLOX's PAN. The lead head reads its bottom-up maps, and the auxiliary one its top-down."""

    def __init__(self, widths: list[int], arch: YoloxArch) -> None:
        super().__init__()
        pairs = list(pairwise(widths))
        self.top_down = nn.ModuleList(TopDown(*pair, arch) for pair in reversed(pairs))
        self.bottom_up = nn.ModuleList(BottomUp(*pair, arch) for pair in pairs)
        self.lead_widths = self.aux_widths = widths

    def forward(self, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        top_down = maps[-1:]
        laterals: list[Tensor] = []
        for merge, lateral in zip(self.top_down, reversed(maps[:-1]), strict=True):
            merged, reduced = merge(lateral, top_down[0])
            top_down = [merged, *top_down]
            laterals = [reduced, *laterals]
        bottom_up = top_down[:1]
        for merge, lateral in zip(self.bottom_up, laterals, strict=True):
            bottom_up.append(merge(bottom_up[-1], lateral))
        return bottom_up, top_down


class DecoupledHead(nn.Module):
    """A head with two towers on each level: one for box and objectness, and one for the classes."""

    def __init__(self, widths: Sequence[int], spec: ModelSpec, arch: YoloxArch) -> None:
        super().__init__()
        classes = len(spec.classes)

        def towers() -> nn.ModuleList:
            return nn.ModuleList(
                nn.Sequential(arch.conv3x3(width, width), arch.conv3x3(width, width))
                for width in widths
            )

        def output_layers(priors: list[list[float]]) -> nn.ModuleList:
            return nn.ModuleList(
                output_layer(width, torch.tensor(prior), implicit=False)
                for width, prior in zip(widths, priors, strict=True)
            )

        self.box_towers = towers()
        self.class_towers = towers()
        self.boxes = output_layers([[0.5, 0.5, 1, 1]] * len(widths))
        self.objectness = output_layers([[log_prior(8, stride)] for stride in spec.strides])
        self.outputs = output_layers([[math.log(0.7 / classes)] * classes] * len(widths))

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        levels = []
        for level, x in enumerate(maps):
            for_boxes = self.box_towers[level](x)
            boxes = self.boxes[level](for_boxes)
            objectness = self.objectness[level](for_boxes)
            classes = self.outputs[level](self.class_towers[level](x))
            levels.append(torch.cat([boxes, objectness, classes], 1).flatten(2).mT)
        return torch.cat(levels, 1)


class YoloxDecoder(PointDecoder):
    """YOLOX's decoding: a centre's offset from its cell and the log of the size, both in cells."""

    def boxes(self, logits: Tensor, slots: Tensor | None = None) -> Tensor:
        cell_xy, stride, _ = self.priors(slots)
        offset_xy, log_wh = logits[..., BOX].split(2, -1)
        cells_wh = log_wh.clamp(max=_MAX_LOG_CELLS).exp()
        return from_centre((cell_xy + offset_xy) * stride, cells_wh * stride)

    def scores(self, logits: Tensor) -> Tensor:
        return logits[..., OBJECTNESS_COLUMN].sigmoid() * logits[..., CLASSES].sigmoid()


class Yolox(Family[YoloxArch]):
    """The family of YOLOX-nano, -tiny, -s and -m."""

    architectures = ARCHITECTURES

    def backbone(self, spec: ModelSpec) -> BaseBackbone:
        return Backbone(self.arch(spec))

    def neck(self, spec: ModelSpec, widths: list[int]) -> BaseNeck:
        return Neck(widths, self.arch(spec))

    def before_head(self, spec: ModelSpec, inputs: int, out: int, *, lead: bool) -> nn.Module:
        return self.arch(spec).convs.conv(inputs, out, 1)

    def head(self, spec: ModelSpec, widths: list[int], *, implicit: bool) -> nn.Module:
        return DecoupledHead(widths, spec, self.arch(spec))

    def decoder(self, spec: ModelSpec, height: int, width: int) -> BoxDecoder:
        return YoloxDecoder(spec.strides, height, width)

    def loss(self, spec: ModelSpec, params: LossParams, decoder: BoxDecoder) -> Loss:
        gains = Gains.of(params, box=5, objectness=1, classes=1)
        return YoloxLoss(decoder, params.assigner_for(spec.head), gains)
