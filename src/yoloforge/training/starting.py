"""A network as it is before its first step: seeded, given any pretrained weights, and frozen."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from yoloforge.files import file_digest
from yoloforge.models.card import Card
from yoloforge.models.network import Network, is_within
from yoloforge.models.storage import Weights, read_card
from yoloforge.pretrained.transfer import Transfer, transfer
from yoloforge.pretrained.unfolding import has_blank_norms, measure_blank_norms


@dataclass(frozen=True)
class Start:
    """A file of weights to begin with."""

    path: Path
    digest: str
    card: Card

    @classmethod
    def at(cls, path: Path) -> "Start":
        return cls(path.resolve(), file_digest(path), read_card(path))


def first_network(
    card: Card, seed: int, start: Start | None, images: Tensor
) -> tuple[Network, Transfer]:
    """`images` are a sample of the training set, for weights that have lost their batch norm."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = Network(card)
        if start is None:
            return network, Transfer(frozenset(), "")
        weights = Weights.load(start.path)
        if weights.card.classes and has_blank_norms(weights):
            measure_blank_norms(source := weights.network(), images)
            weights = replace(weights, tensors=source.state_dict())
    return network, transfer(weights, network)


def freeze(network: nn.Module, parts: tuple[str, ...]) -> None:
    """Puts the network in training mode, but for these parts: their statistics stay as well."""
    network.train()
    for name, module in network.named_modules():
        module.training = not is_within(name, *parts)
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(not is_within(name, *parts))
