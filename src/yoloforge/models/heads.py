"""Detection heads, which turn one map for each level into logits [batch, slot, field].

`yoloforge.models.decoders` says how slots and fields are laid out.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from yoloforge.models.decoders import BINS, CLASSES, OBJECTNESS
from yoloforge.models.layers import ConvFactory, Fusable, conv_with
from yoloforge.models.spec import ModelSpec


class Logits(NamedTuple):
    """The raw outputs of the lead head and of any auxiliary one, each [batch, slot, field]."""

    lead: Tensor
    aux: Tensor | None


class Implicit(Fusable):
    """A 1x1 convolution between a learnt shift and a learnt scale: YOLOR's implicit knowledge."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv
        self.shift = nn.Parameter(torch.empty(conv.in_channels).normal_(0, 0.02))
        self.scale = nn.Parameter(torch.empty(conv.out_channels).normal_(1, 0.02))

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x + self.shift[:, None, None]) * self.scale[:, None, None]

    def fuse(self) -> nn.Module:
        weight = self.conv.weight
        bias = self.conv.get_parameter("bias") + weight.flatten(1) @ self.shift
        return conv_with(self.conv, weight * self.scale[:, None, None, None], bias * self.scale)


def output_layer(inputs: int, prior: Tensor, implicit: bool) -> nn.Module:
    """Build a head's last 1x1 convolution, with `prior` added to its initial bias."""
    conv = nn.Conv2d(inputs, len(prior), 1)
    conv.get_parameter("bias").data += prior
    return Implicit(conv) if implicit else conv


def log_prior(objects: float, stride: int) -> float:
    """Return the log of the share of a level's cells that hold one of so many objects.

    As published, it counts the cells of a 640 px input, whatever the real input is.
    """
    return math.log(objects / (640 / stride) ** 2)


class AnchorHead(nn.Module):
    """A 1x1 convolution for each level. It starts by expecting eight objects, of any class."""

    def __init__(self, widths: Sequence[int], spec: ModelSpec, implicit: bool) -> None:
        super().__init__()
        self.anchors = len(spec.anchors[0])
        classes = len(spec.classes)
        self.outputs = nn.ModuleList()
        for width, stride in zip(widths, spec.strides, strict=True):
            prior = torch.zeros(self.anchors, 5 + classes)
            prior[:, OBJECTNESS] = log_prior(8, stride)
            prior[:, CLASSES] = math.log(0.6 / (classes - 0.99))
            self.outputs.append(output_layer(width, prior.flatten(), implicit))

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        levels = []
        for output, x in zip(self.outputs, maps, strict=True):
            by_anchor = output(x).flatten(2).unflatten(1, (self.anchors, -1))  # [B, A, field, cell]
            levels.append(by_anchor.transpose(2, 3).flatten(1, 2))
        return torch.cat(levels, 1)


class AnchorFreeHead(nn.Module):
    """A decoupled head: each level has a tower for the box's sides, and another for its class.

    The implicit vectors go around each tower's last layer, since only there do they fuse exactly.
    """

    def __init__(
        self,
        widths: Sequence[int],
        class_width: int,
        spec: ModelSpec,
        implicit: bool,
        convs: ConvFactory,
    ) -> None:
        super().__init__()
        classes = len(spec.classes)
        box_width = max(widths[0] // 4, 16)

        def tower(inputs: int, width: int) -> nn.Sequential:
            return nn.Sequential(convs.conv(inputs, width, 3), convs.conv(width, width, 3))

        # Nearer bins start likelier, so that the first boxes are about four cells wide.
        side_prior = -0.4 * torch.arange(BINS).tile(4)
        self.sides = nn.ModuleList(
            tower(width, box_width).append(output_layer(box_width, side_prior, implicit))
            for width in widths
        )
        self.class_towers = nn.ModuleList(tower(width, class_width) for width in widths)
        self.outputs = nn.ModuleList(
            output_layer(
                class_width, torch.full([classes], log_prior(5 / classes, stride)), implicit
            )
            for stride in spec.strides
        )

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        parts = zip(self.sides, self.class_towers, self.outputs, maps, strict=True)
        levels = [torch.cat([sides(x), output(tower(x))], 1) for sides, tower, output, x in parts]
        return torch.cat([level.flatten(2).mT for level in levels], 1)
