"""Which of a model's parameters the optimisers treat apart from the rest."""

from typing import NamedTuple

from torch import Tensor, nn

from yoloforge.models.layers import Conv


class ParameterGroups(NamedTuple):
    """The parameters that get weight decay. All others get none, and Adam's update under Muon."""

    orthogonalised: list[Tensor]
    """The kernels that Muon orthogonalises. The size of each must be a multiple of four."""
    decayed: list[Tensor]
    """Further kernels with weight decay. It may repeat the orthogonalised ones."""


def default_parameter_groups(model: nn.Module) -> ParameterGroups:
    """Orthogonalise the dense `Conv` kernels, and decay every kernel but the output layers'.

    The model must have a `backbone`. One of timm's has plain layers in place of `Conv` blocks.
    """
    convs = [block.conv for block in model.modules() if isinstance(block, Conv)]
    backbone = model.get_submodule("backbone").modules()
    backbone_layers = [layer for layer in backbone if isinstance(layer, nn.Conv2d | nn.Linear)]
    return ParameterGroups(
        orthogonalised=[conv.weight for conv in convs if conv.groups == 1],
        decayed=[layer.weight for layer in (*backbone_layers, *convs)],
    )
