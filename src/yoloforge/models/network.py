"""A detector, built from its card: backbone, neck, and lead and auxiliary branches."""

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from yoloforge.models.architectures import Yolov7Arch
from yoloforge.models.decoders import build_decoder
from yoloforge.models.families import yolov2, yolov7
from yoloforge.models.heads import AnchorFreeHead, AnchorHead
from yoloforge.models.layers import ConvFactory, Fusable
from yoloforge.models.spec import ModelSpec

if TYPE_CHECKING:
    from yoloforge.models.backbones import TimmBackbone


def _conv_factory(spec: ModelSpec) -> ConvFactory:
    plan = spec.arch
    return ConvFactory(plan.activation, plan.norm_eps, rep_conv=plan.rep_conv == "everywhere")


def backbone_of(spec: ModelSpec) -> "yolov7.Backbone | yolov2.Darknet19 | TimmBackbone":
    if spec.backbone:
        from yoloforge.models.backbones import TimmBackbone  # which takes seconds to load

        return TimmBackbone(spec.backbone)
    if isinstance(plan := spec.arch, Yolov7Arch):
        return yolov7.Backbone(plan, _conv_factory(spec))
    return yolov2.Darknet19(plan, _conv_factory(spec))


class Branch(nn.Module):
    """Neck maps -> logits: a 3x3 layer on each level, then the head."""

    def __init__(self, inputs: list[int], spec: ModelSpec, *, lead: bool) -> None:
        super().__init__()
        plan, convs = spec.arch, _conv_factory(spec)
        widths, implicit = plan.lead_widths if lead else plan.aux_widths, lead and plan.implicit
        before_head = replace(convs, rep_conv=lead and plan.rep_conv != "nowhere")
        self.widen = nn.ModuleList(
            before_head.conv(*pair, 3) for pair in zip(inputs, widths, strict=True)
        )
        self.head = (
            AnchorFreeHead(widths, spec, implicit, replace(convs, rep_conv=False))
            if spec.anchor_free
            else AnchorHead(widths, spec, implicit)
        )

    def forward(self, maps: list[Tensor]) -> Tensor:
        return self.head([widen(x) for widen, x in zip(self.widen, maps, strict=True)])


class Logits(NamedTuple):
    """Raw outputs, each [batch, slot, field]."""

    lead: Tensor
    aux: Tensor | None


class Network(nn.Module):
    """Takes RGB images [batch, 3, height, width] with values from 0 to 1."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec, plan = spec, spec.arch
        self.backbone = backbone_of(spec)
        self.neck = (
            yolov7.Neck(self.backbone.widths, plan, _conv_factory(spec), spec.partial_aux)
            if isinstance(plan, Yolov7Arch)
            else yolov2.Passthrough(
                self.backbone.widths, plan, _conv_factory(spec), spec.darknet_reorg
            )
        )
        self.lead = Branch(self.neck.lead_widths, spec, lead=True)
        self.aux = Branch(self.neck.aux_widths, spec, lead=False) if spec.aux else None
        if spec.fused:
            _fuse_children(self)

    def forward(self, images: Tensor) -> Logits:
        for_lead, for_aux = self.neck(self.backbone(images))
        return Logits(self.lead(for_lead), None if self.aux is None else self.aux(for_aux))

    def fused(self) -> "Network":
        """A copy for deployment: no aux branch, and every `Fusable` block folded."""
        network = copy.deepcopy(self)
        network.spec, network.aux = replace(self.spec, aux=False, fused=True), None
        _fuse_children(network)
        return network.eval()


@torch.no_grad()
def _fuse_children(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, Fusable):
            setattr(module, name, child.fuse())
        else:
            _fuse_children(child)


def is_within(name: str, *parts: str) -> bool:
    """Whether a module or tensor, by its dotted name, belongs to any of these parts."""
    return any(f"{name}.".startswith(f"{part}.") for part in parts)


def build_meta_model(spec: ModelSpec) -> Network:
    """A network with shapes but no values, which takes no memory."""
    with torch.device("meta"):
        return Network(spec)


class InferenceModel(nn.Module):
    """Images -> boxes [batch, slot, 4] in input pixels, and scores [batch, slot, class]."""

    def __init__(self, network: Network, size: tuple[int, int] | None = None) -> None:
        super().__init__()
        self.network = network
        self.decoder = build_decoder(network.spec, size).to(next(network.parameters()).device)
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.network(images).lead
        return self.decoder.boxes(logits), self.decoder.scores(logits)
