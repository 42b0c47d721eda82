"""A detector and its decoder and loss, assembled from its family's parts as its spec says.

Two settings replace parts of any family: `model.backbone` and `model.anchor_free`.
"""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from yoloforge.config.schema import LossParams
from yoloforge.models.decoders import AnchorFreeDecoder, BoxDecoder
from yoloforge.models.families.base import BaseBackbone
from yoloforge.models.families.registry import arch_of, family_of
from yoloforge.models.heads import AnchorFreeHead, Logits
from yoloforge.models.layers import scale_width
from yoloforge.models.losses.anchor_free import AnchorFreeLoss
from yoloforge.models.losses.base import Gains, Loss
from yoloforge.models.parameter_groups import ParameterGroups
from yoloforge.models.spec import ModelSpec


def backbone_of(spec: ModelSpec) -> BaseBackbone:
    """Build the spec's backbone: timm's if it names one, or else its family's."""
    if spec.backbone:
        # Importing timm takes seconds, so only a model that needs it does so.
        from yoloforge.models.backbones import TimmBackbone

        return TimmBackbone(spec.backbone)
    return family_of(spec).backbone(spec)


class Branch(nn.Module):
    """The lead or the auxiliary branch: one layer on each level of the neck, and then the head."""

    def __init__(self, inputs: list[int], spec: ModelSpec, *, lead: bool) -> None:
        super().__init__()
        family = family_of(spec)
        arch = family.arch(spec)
        widths = arch.lead_widths if lead else arch.aux_widths
        implicit = lead and arch.implicit
        self.widen = nn.ModuleList(
            family.before_head(spec, *pair, lead=lead) for pair in zip(inputs, widths, strict=True)
        )
        self.head: nn.Module
        if spec.anchor_free:
            convs = replace(arch.convs, rep_conv=False)
            self.head = AnchorFreeHead(widths, class_tower_width(spec), spec, implicit, convs)
        else:
            self.head = family.head(spec, widths, implicit=implicit)

    def forward(self, maps: list[Tensor]) -> Tensor:
        return self.head([widen(x) for widen, x in zip(self.widen, maps, strict=True)])


def class_tower_width(spec: ModelSpec) -> int:
    """Return the width of the anchor-free head's class towers, which grows with the classes."""
    for_classes = scale_width(len(spec.classes) + scale_width(60, spec.width), 1)
    return spec.class_tower or max(arch_of(spec).lead_widths[0], for_classes)


class Network(nn.Module):
    """A detector, from RGB images [batch, 3, height, width] with values in 0..1 to `Logits`."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        family = family_of(spec)
        self.spec = spec
        self.backbone = backbone_of(spec)
        self.neck = family.neck(spec, self.backbone.widths)
        self.lead = Branch(self.neck.lead_widths, spec, lead=True)
        self.aux = Branch(self.neck.aux_widths, spec, lead=False) if spec.aux else None
        if spec.fused:
            family.fuse(self)

    def forward(self, images: Tensor) -> Logits:
        for_lead, for_aux = self.neck(self.backbone(images))
        return Logits(self.lead(for_lead), None if self.aux is None else self.aux(for_aux))

    def fused(self) -> "Network":
        """Return a copy for deployment, with its blocks fused and no auxiliary branch."""
        network = copy.deepcopy(self)
        network.spec = replace(self.spec, aux=False, fused=True)
        network.aux = None
        family_of(self.spec).fuse(network)
        return network.eval()

    def parameter_groups(self) -> ParameterGroups:
        """Return the groups into which the family sorts this network's parameters."""
        return family_of(self.spec).parameter_groups(self)


def build_network(spec: ModelSpec, seed: int = 0) -> Network:
    """Build a network with seeded initial weights, and leave PyTorch's generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Network(spec)


def build_meta_model(spec: ModelSpec) -> Network:
    """Build a network on the meta device: it has shapes but no values, and takes no memory."""
    with torch.device("meta"):
        return Network(spec)


def build_decoder(spec: ModelSpec, size: tuple[int, int] | None = None) -> BoxDecoder:
    """Build the box decoder for an input of this width and height, or for the spec's usual one.

    Anchors keep their size in pixels, whatever the input's.
    """
    width, height = size or spec.input_size
    if spec.anchor_free:
        return AnchorFreeDecoder(spec.strides, height, width)
    return family_of(spec).decoder(spec, height, width)


def build_loss(spec: ModelSpec, params: LossParams, side: int | None = None) -> Loss:
    """Build the loss for square inputs of `side`, or for the spec's usual input."""
    decoder = build_decoder(spec, (side, side) if side else None)
    if spec.anchor_free:
        gains = Gains.of(params, box=7.5, objectness=0, classes=0.5)
        return AnchorFreeLoss(decoder, params.assigner_for(spec.head), gains)
    return family_of(spec).loss(spec, params, decoder)


def is_within(name: str, *parts: str) -> bool:
    """Return whether a module or tensor, by its dotted name, belongs to any of these parts."""
    return any(f"{name}.".startswith(f"{part}.") for part in parts)


class InferenceModel(nn.Module):
    """A network with its decoder.

    It maps images to boxes [batch, slot, 4] in input pixels, and scores [batch, slot, class].
    """

    def __init__(self, network: Network, size: tuple[int, int] | None = None) -> None:
        super().__init__()
        self.network = network
        self.decoder = build_decoder(network.spec, size).to(next(network.parameters()).device)
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.network(images).lead
        return self.decoder.boxes(logits), self.decoder.scores(logits)


def as_input(pixels: Tensor) -> Tensor:
    """Turn uint8 pixels [image, y, x, 3] into a network's input [image, 3, y, x], from 0 to 1."""
    return pixels.permute(0, 3, 1, 2) / 255
