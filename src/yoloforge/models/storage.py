"""Networks as safetensors files: tensors and a card, and nothing that can run."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from yoloforge.errors import ModelError
from yoloforge.files import write_bytes
from yoloforge.models.card import Card
from yoloforge.models.network import Network


def save_network(network: Network, path: Path) -> None:
    tensors = {name: t.cpu().contiguous().clone() for name, t in network.state_dict().items()}
    write_bytes(path, save(tensors, network.card.to_metadata()))


def load_network(path: Path) -> Network:
    """The network in eval mode, on the CPU."""
    try:
        with safe_open(path, "pt") as file:
            network = Network(Card.from_metadata(file.metadata(), path))
        network.load_state_dict(load_file(path))
    except SafetensorError as error:
        raise ModelError(f"{path}: damaged or not safetensors ({error}); export again") from None
    return network.eval()
