"""Weights as safetensors files: tensors and a card, and nothing that can run."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from yoloforge.errors import ModelError
from yoloforge.files import write_bytes
from yoloforge.models.card import Card
from yoloforge.models.network import Network


@dataclass(frozen=True)
class Weights:
    """A network's tensors by name. If the card has no classes, they are its backbone's alone."""

    card: Card
    tensors: dict[str, Tensor]

    @classmethod
    def of_backbone(cls, card: Card, backbone: nn.Module) -> "Weights":
        return cls(card, backbone.state_dict(prefix="backbone."))

    @classmethod
    def load(cls, path: Path) -> "Weights":
        return cls(read_card(path), load_file(path))

    def save(self, path: Path) -> None:
        tensors = {name: t.cpu().contiguous().clone() for name, t in self.tensors.items()}
        write_bytes(path, save(tensors, self.card.to_metadata()))

    def network(self) -> Network:
        """In eval mode, on the CPU."""
        network = Network(self.card)
        network.load_state_dict(self.tensors)
        return network.eval()


def read_card(path: Path) -> Card:
    try:
        with safe_open(path, "pt") as file:
            return Card.from_metadata(file.metadata(), path)
    except SafetensorError as error:
        raise ModelError(f"{path}: damaged or not safetensors ({error}); export again") from None


def save_network(network: Network, path: Path) -> None:
    Weights(network.card, network.state_dict()).save(path)


def require_detector(weights: Weights, path: Path) -> Network:
    if not weights.card.classes:
        raise ModelError(f"{path}: holds only a backbone; train from it with model.weights")
    return weights.network()


def load_network(path: Path) -> Network:
    return require_detector(Weights.load(path), path)
