"""A network as it is before its first step: seeded, given any pretrained weights, and frozen."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from yoloforge.config.schema import ALL_NORMS
from yoloforge.models.convert.transfer import Transfer, transfer
from yoloforge.models.convert.unfuse import has_blank_norms, measure_blank_norms
from yoloforge.models.network import Network, build_network, is_within
from yoloforge.models.spec import ModelSpec, read_spec
from yoloforge.models.weights import Weights
from yoloforge.utils.files import file_digest


@dataclass(frozen=True)
class StartingWeights:
    """A file of weights to begin with."""

    path: Path
    digest: str
    spec: ModelSpec

    @classmethod
    def at(cls, path: Path) -> "StartingWeights":
        """Describe the safetensors file at `path`."""
        return cls(path.resolve(), file_digest(path), read_spec(path))


def initial_network(
    spec: ModelSpec, seed: int, start: StartingWeights | None, images: Tensor
) -> tuple[Network, Transfer]:
    """Return the seeded network, with any starting weights loaded, and what was loaded.

    `images` are a sample of the training set, for weights that have lost their batch norm.
    """
    network = build_network(spec, seed)
    if start is None:
        return network, Transfer(frozenset(), "")
    weights = Weights.load(start.path)
    if weights.spec.classes and has_blank_norms(weights):
        source = weights.network()
        measure_blank_norms(source, images)
        weights = replace(weights, tensors=source.state_dict())
    return network, transfer(weights, network)


def freeze(network: nn.Module, parts: tuple[str, ...], pretrained: Collection[str] = ()) -> None:
    """Put the network in training mode, but keep these parts' weights and statistics fixed.

    `ALL_NORMS` stands for the batch norms whose statistics are among the `pretrained` tensors.
    """
    if ALL_NORMS in parts:
        statistics = (name for name in pretrained if name.endswith(".running_var"))
        parts += tuple(name.removesuffix(".running_var") for name in statistics)
    network.train()
    for name, module in network.named_modules():
        module.training = not is_within(name, *parts)
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(not is_within(name, *parts))


@torch.no_grad()
def as_if_pretrained(network: Network) -> frozenset[str]:
    """Give a random network the statistics of its own activations, and return its tensors' names.

    It can then be timed with its batch norm frozen, under which its signal would have vanished.
    """
    images = torch.rand(2, 3, 128, 128, generator=torch.Generator().manual_seed(0))
    update_bn([images], network)
    return frozenset(name for name in network.state_dict() if not is_within(name, "aux"))
