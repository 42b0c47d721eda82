"""The interface that a model family implements.

A detector is `backbone -> neck -> before_head -> head`. Its decoder turns the head's logits into
boxes and scores, and its loss trains them. `model.backbone` and `model.anchor_free` replace parts
of any family: `yoloforge.models.network` does that, so a family knows nothing of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

from torch import Tensor, nn

from yoloforge.config.schema import ArchConfig, LossParams, RepConvPlaces
from yoloforge.models.decoders import BoxDecoder
from yoloforge.models.heads import AnchorHead
from yoloforge.models.layers import ConvFactory, fuse_children
from yoloforge.models.losses.base import Loss
from yoloforge.models.parameter_groups import ParameterGroups, default_parameter_groups
from yoloforge.models.spec import ActivationName, ModelSpec


@dataclass(frozen=True, kw_only=True)
class ArchDef(ABC):
    """The table of widths and depths that fixes a model's layers. Equal tables build equal layers.

    A setting in `ModelSpec.switches` replaces the field of the same name.
    """

    activation: ActivationName
    norm_eps: float
    rep_conv: RepConvPlaces = "nowhere"
    implicit: bool = False

    @property
    @abstractmethod
    def lead_widths(self) -> list[int]:
        """The width of the layer before the lead head, on each level."""

    @property
    def aux_widths(self) -> list[int]:
        """The width of the layer before the auxiliary head, on each level."""
        return self.lead_widths

    @property
    def convs(self) -> ConvFactory:
        """The factory for the convolutions of the backbone and the neck."""
        return ConvFactory(self.activation, self.norm_eps, rep_conv=self.rep_conv == "everywhere")

    @abstractmethod
    def scaled(self, model: ArchConfig) -> Self:
        """Return the table at the model's depth and width."""


class BaseBackbone(nn.Module):
    """A module that maps RGB images, from 0 to 1, to a list of feature maps, finest first."""

    widths: list[int]
    """The channels of each map."""


class StagedBackbone(BaseBackbone):
    """A stem and a row of stages, which gives the map of each stage but the first."""

    stem: nn.Sequential
    stages: nn.ModuleList

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[2:]


class BaseNeck(nn.Module):
    """A module that maps the backbone's features to two lists: the lead and the aux head's."""

    lead_widths: list[int]
    """The channels of the lead head's map on each level."""
    aux_widths: list[int]
    """The channels of the auxiliary head's map on each level."""


Arch = TypeVar("Arch", bound=ArchDef)


class Family(ABC, Generic[Arch]):
    """How the models of one family are built, decoded, trained and fused."""

    architectures: Mapping[str, Arch]
    """The table of each published model, by its name in the catalogue."""

    def arch(self, spec: ModelSpec) -> Arch:
        """Return the published table, scaled and switched as the spec says."""
        arch = self.architectures[spec.name].scaled(spec)
        switches = {name: value for name, value in spec.switches.items() if hasattr(arch, name)}
        return replace(arch, **switches)

    @abstractmethod
    def backbone(self, spec: ModelSpec) -> BaseBackbone:
        """Build the backbone."""

    @abstractmethod
    def neck(self, spec: ModelSpec, widths: list[int]) -> BaseNeck:
        """Build the neck, for backbone maps of these widths."""

    def before_head(self, spec: ModelSpec, inputs: int, out: int, *, lead: bool) -> nn.Module:
        """Build the layer between one level of the neck and the head: by default a 3x3."""
        arch = self.arch(spec)
        convs = replace(arch.convs, rep_conv=lead and arch.rep_conv != "nowhere")
        return convs.conv(inputs, out, 3)

    def head(self, spec: ModelSpec, widths: list[int], *, implicit: bool) -> nn.Module:
        """Build the head, which turns one map for each level into logits [batch, slot, field].

        The layers whose rows depend on the classes must be named `outputs`, and end each anchor's
        rows with the classes'. `convert.transfer` finds them so.
        """
        return AnchorHead(widths, spec, implicit)

    @abstractmethod
    def decoder(self, spec: ModelSpec, height: int, width: int) -> BoxDecoder:
        """Build the decoder of the head's logits, for one input size."""

    @abstractmethod
    def loss(self, spec: ModelSpec, params: LossParams, decoder: BoxDecoder) -> Loss:
        """Build the head's loss, with the family's gains where `params` leave them open."""

    def fuse(self, network: nn.Module) -> None:
        """Give the network its deployment form, in place: by default, fuse each `Fusable`."""
        fuse_children(network)

    def parameter_groups(self, model: nn.Module) -> ParameterGroups:
        """Choose the parameters that Muon orthogonalises, and those that weight decay reaches."""
        return default_parameter_groups(model)

    def paper_recipe(self, model: ArchConfig, batch: int) -> dict[str, Any] | None:
        """Return the `train` settings of the family's paper for this batch size, if it has any."""
        return None
