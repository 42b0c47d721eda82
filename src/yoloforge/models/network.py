"""A detector, built from its card: backbone, neck, and lead and auxiliary branches."""

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from yoloforge.models import yolov2, yolov7
from yoloforge.models.blocks import Foldable, Kit
from yoloforge.models.card import Card
from yoloforge.models.families import Yolov7
from yoloforge.models.grid import grid_of
from yoloforge.models.head import AnchorFreeHead, AnchorHead

if TYPE_CHECKING:
    from yoloforge.models.timm_backbone import TimmBackbone


def _kit(card: Card) -> Kit:
    plan = card.blueprint
    return Kit(plan.activation, plan.norm_eps, rep_conv=plan.rep_conv == "everywhere")


def backbone_of(card: Card) -> "yolov7.Backbone | yolov2.Darknet19 | TimmBackbone":
    if card.backbone:
        from yoloforge.models.timm_backbone import TimmBackbone  # which takes seconds to load

        return TimmBackbone(card.backbone)
    if isinstance(plan := card.blueprint, Yolov7):
        return yolov7.Backbone(plan, _kit(card))
    return yolov2.Darknet19(plan, _kit(card))


class Branch(nn.Module):
    """Neck maps -> logits: a 3x3 layer on each level, then the head."""

    def __init__(self, inputs: list[int], card: Card, *, lead: bool) -> None:
        super().__init__()
        plan, kit = card.blueprint, _kit(card)
        widths, implicit = plan.lead_widths if lead else plan.aux_widths, lead and plan.implicit
        before_head = replace(kit, rep_conv=lead and plan.rep_conv != "nowhere")
        self.widen = nn.ModuleList(
            before_head.conv(*pair, 3) for pair in zip(inputs, widths, strict=True)
        )
        self.head = (
            AnchorFreeHead(widths, card, implicit, replace(kit, rep_conv=False))
            if card.anchor_free
            else AnchorHead(widths, card, implicit)
        )

    def forward(self, maps: list[Tensor]) -> Tensor:
        return self.head([widen(x) for widen, x in zip(self.widen, maps, strict=True)])


class Logits(NamedTuple):
    """Raw outputs, each [batch, slot, field]."""

    lead: Tensor
    aux: Tensor | None


class Network(nn.Module):
    """Takes RGB images [batch, 3, height, width] with values from 0 to 1."""

    def __init__(self, card: Card) -> None:
        super().__init__()
        self.card, plan = card, card.blueprint
        self.backbone = backbone_of(card)
        self.neck = (
            yolov7.Neck(self.backbone.widths, plan, _kit(card), card.partial_aux)
            if isinstance(plan, Yolov7)
            else yolov2.Passthrough(self.backbone.widths, plan, _kit(card), card.darknet_reorg)
        )
        self.lead = Branch(self.neck.lead_widths, card, lead=True)
        self.aux = Branch(self.neck.aux_widths, card, lead=False) if card.aux else None
        if card.fused:
            _fold_children(self)

    def forward(self, images: Tensor) -> Logits:
        for_lead, for_aux = self.neck(self.backbone(images))
        return Logits(self.lead(for_lead), None if self.aux is None else self.aux(for_aux))

    def fused(self) -> "Network":
        """A copy for deployment: no aux branch, and every `Foldable` block folded."""
        network = copy.deepcopy(self)
        network.card, network.aux = replace(self.card, aux=False, fused=True), None
        _fold_children(network)
        return network.eval()


@torch.no_grad()
def _fold_children(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, Foldable):
            setattr(module, name, child.folded())
        else:
            _fold_children(child)


def is_within(name: str, *parts: str) -> bool:
    """Whether a module or tensor, by its dotted name, belongs to any of these parts."""
    return any(f"{name}.".startswith(f"{part}.") for part in parts)


def outline(card: Card) -> Network:
    """A network with shapes but no values, which takes no memory."""
    with torch.device("meta"):
        return Network(card)


class Decoded(nn.Module):
    """Images -> boxes [batch, slot, 4] in input pixels, and scores [batch, slot, class]."""

    def __init__(self, network: Network, size: tuple[int, int] | None = None) -> None:
        super().__init__()
        self.network = network
        self.grid = grid_of(network.card, size).to(next(network.parameters()).device)
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.network(images).lead
        return self.grid.boxes(logits), self.grid.scores(logits)
