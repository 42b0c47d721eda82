"""YOLOv7, built from a card: backbone, path-aggregation neck, and lead and auxiliary heads."""

import copy
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yoloforge.models import blocks
from yoloforge.models.blocks import Activation, Conv, Elan
from yoloforge.models.card import Card
from yoloforge.models.families import STRIDES, Blueprint, Downsample, ElanPlan
from yoloforge.models.head import Grid, Head, class_scores

_ACTIVATIONS: dict[str, Activation] = {
    "leaky": partial(nn.LeakyReLU, 0.1, inplace=True),
    "silu": nn.SiLU,
}


def _downsample(kind: Downsample, inputs: int, out: int, act: Activation) -> nn.Module:
    match kind:
        case "conv":
            return Conv(inputs, out, 3, act, stride=2)
        case "pool":
            return nn.MaxPool2d(2)
        case "pool-and-conv":
            return blocks.PoolAndConv(inputs, out, act)


class Backbone(nn.Module):
    """Images -> the maps at strides 8, 16 and 32."""

    def __init__(self, plan: Blueprint, act: Activation) -> None:
        super().__init__()
        self.stem, width = nn.Sequential(), 3
        for out, stride in plan.stem:
            self.stem.append(Conv(width, out, 3, act, stride))
            width = out
        self.stages = nn.ModuleList([Elan(width, plan.backbone[0], act)])
        for finer, stage in pairwise(plan.backbone):
            down = _downsample(plan.backbone_down, finer.out, finer.out, act)
            self.stages.append(nn.Sequential(down, Elan(finer.out, stage, act)))
        self.widths = [stage.out for stage in plan.backbone[1:]]

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[2:]


class TopDown(nn.Module):
    """Merges a coarser map into a backbone map."""

    def __init__(self, lateral: int, coarser: int, plan: ElanPlan, act: Activation) -> None:
        super().__init__()
        self.reduce = Conv(coarser, plan.out, 1, act)
        self.lateral = Conv(lateral, plan.out, 1, act)
        self.elan = Elan(2 * plan.out, plan, act)

    def forward(self, lateral: Tensor, coarser: Tensor) -> Tensor:
        enlarged = F.interpolate(self.reduce(coarser), scale_factor=2.0)
        return self.elan(torch.cat([self.lateral(lateral), enlarged], 1))


class BottomUp(nn.Module):
    """Merges a finer map into a top-down map."""

    def __init__(self, finer: int, plan: ElanPlan, down: Downsample, act: Activation) -> None:
        super().__init__()
        self.down = _downsample(down, finer, plan.out, act)
        self.elan = Elan(2 * plan.out, plan, act)

    def forward(self, finer: Tensor, lateral: Tensor) -> Tensor:
        return self.elan(torch.cat([self.down(finer), lateral], 1))


class Neck(nn.Module):
    """Backbone maps -> the maps of the top-down pass and of the bottom-up pass, finest first."""

    def __init__(self, widths: list[int], plan: Blueprint, act: Activation) -> None:
        super().__init__()
        spp = blocks.TinySpp if plan.spp == "tiny" else blocks.CspSpp
        self.spp = spp(widths[-1], plan.neck[-1].out, act)
        self.top_down = nn.ModuleList(
            TopDown(widths[level], plan.neck[level + 1].out, plan.neck[level], act)
            for level in reversed(range(len(widths) - 1))
        )
        self.bottom_up = nn.ModuleList(
            BottomUp(finer.out, level, plan.neck_down, act) for finer, level in pairwise(plan.neck)
        )

    def forward(self, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        top_down = [self.spp(maps[-1])]
        for merge, lateral in zip(self.top_down, reversed(maps[:-1]), strict=True):
            top_down.insert(0, merge(lateral, top_down[0]))
        bottom_up = top_down[:1]
        for merge, lateral in zip(self.bottom_up, top_down[1:], strict=True):
            bottom_up.append(merge(bottom_up[-1], lateral))
        return top_down, bottom_up


class Branch(nn.Module):
    """Neck maps -> logits: a 3x3 layer that doubles each width, then the head."""

    def __init__(self, card: Card, act: Activation, *, lead: bool) -> None:
        super().__init__()
        plan = card.blueprint
        widths = [level.out for level in plan.neck]
        self.widen = nn.ModuleList(
            blocks.RepConv(w, 2 * w, act) if lead and plan.rep_conv else Conv(w, 2 * w, 3, act)
            for w in widths
        )
        anchors, classes = len(card.anchors[0]), len(card.classes)
        self.head = Head([2 * w for w in widths], STRIDES, anchors, classes, implicit=lead)

    def forward(self, maps: list[Tensor]) -> Tensor:
        return self.head([widen(x) for widen, x in zip(self.widen, maps, strict=True)])


class Logits(NamedTuple):
    """Raw outputs, each [batch, slot, 5 + classes]."""

    lead: Tensor
    aux: Tensor | None


class Network(nn.Module):
    """Takes RGB images [batch, 3, height, width] with values from 0 to 1."""

    def __init__(self, card: Card) -> None:
        super().__init__()
        self.card = card
        plan = card.blueprint
        act = _ACTIVATIONS[plan.activation]
        self.backbone = Backbone(plan, act)
        self.neck = Neck(self.backbone.widths, plan, act)
        self.lead = Branch(card, act, lead=True)
        self.aux = Branch(card, act, lead=False) if card.aux else None
        if card.fused:
            _fold_children(self)

    def forward(self, images: Tensor) -> Logits:
        top_down, bottom_up = self.neck(self.backbone(images))
        return Logits(self.lead(bottom_up), None if self.aux is None else self.aux(top_down))

    def fused(self) -> "Network":
        """A copy for deployment: no aux branch, batch norm, RepConv or implicit vectors."""
        network = copy.deepcopy(self)
        network.card, network.aux = replace(self.card, aux=False, fused=True), None
        _fold_children(network)
        return network.eval()


@torch.no_grad()
def _fold_children(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, blocks.Foldable):
            setattr(module, name, child.folded())
        else:
            _fold_children(child)


def grid_of(card: Card) -> Grid:
    return Grid(card.anchors, STRIDES, card.resolution, card.resolution)


class Decoded(nn.Module):
    """Images -> boxes [batch, slot, 4] in input pixels, and scores [batch, slot, class]."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.grid = grid_of(network.card).to(next(network.parameters()).device)
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.network(images).lead
        return self.grid.boxes(logits), class_scores(logits)
