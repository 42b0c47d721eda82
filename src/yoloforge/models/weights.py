"""Weights as safetensors files: tensors and a spec, and nothing that can run."""

from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file, save
from torch import Tensor, nn

from yoloforge.errors import ModelError
from yoloforge.models.network import Network, build_network
from yoloforge.models.spec import ModelSpec, read_spec
from yoloforge.utils.files import write_bytes


@dataclass(frozen=True)
class Weights:
    """A network's tensors by name. If the spec has no classes, they are its backbone's alone."""

    spec: ModelSpec
    tensors: dict[str, Tensor]

    @classmethod
    def of_backbone(cls, spec: ModelSpec, backbone: nn.Module) -> "Weights":
        return cls(spec, backbone.state_dict(prefix="backbone."))

    @classmethod
    def load(cls, path: Path) -> "Weights":
        return cls(read_spec(path), load_file(path))

    def save(self, path: Path) -> None:
        tensors = {name: t.cpu().contiguous().clone() for name, t in self.tensors.items()}
        write_bytes(path, save(tensors, self.spec.to_metadata()))

    def network(self) -> Network:
        """Build the network with these weights, in eval mode on the CPU."""
        network = build_network(self.spec)
        network.load_state_dict(self.tensors)
        return network.eval()


def save_network(network: Network, path: Path) -> None:
    Weights(network.spec, network.state_dict()).save(path)


def require_detector(weights: Weights, path: Path) -> Network:
    """Return the weights' network, or raise if the file at `path` held only a backbone."""
    if not weights.spec.classes:
        raise ModelError(f"{path}: holds only a backbone; train from it with model.weights")
    return weights.network()


def load_network(path: Path) -> Network:
    return require_detector(Weights.load(path), path)
