"""Either exported file as one kind of function: a batch of inputs -> boxes and scores."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from yoloforge.conflicts import size_faults
from yoloforge.errors import ModelError
from yoloforge.models.card import Card

if TYPE_CHECKING:  # PyTorch is imported where it is used, so that an ONNX model does without it
    from yoloforge.models.network import Network

Array = NDArray[np.float32]
Runtime = Callable[[Array], tuple[Array, Array]]
"""[batch, 3, y, x] -> boxes [batch, slot, 4] and scores [batch, slot, class]."""


def as_input(pixels: NDArray[np.uint8]) -> Array:
    """[batch, y, x, 3] -> [batch, 3, y, x], from 0 to 1."""
    return pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C") / np.float32(255)


def load_runtime(path: Path, resolution: int | None = None) -> tuple[Runtime, Card]:
    loaders = {".onnx": _load_onnx, ".safetensors": _load_safetensors}
    if not path.is_file():
        raise ModelError(f"{path}: no such file; `dvc repro` writes models to build/export/")
    if path.suffix.lower() not in loaders:
        raise ModelError(
            f"{path}: a model is a .onnx or .safetensors file; `yoloforge import` converts others"
        )
    return loaders[path.suffix.lower()](path, resolution)


def in_pytorch(network: "Network") -> Runtime:
    import torch

    from yoloforge.models.network import Decoded

    model = Decoded(network)

    @torch.no_grad()
    def run(images: Array) -> tuple[Array, Array]:
        boxes, scores = model(torch.from_numpy(images))
        return boxes.numpy(), scores.numpy()

    return run


def _load_onnx(path: Path, resolution: int | None) -> tuple[Runtime, Card]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors have no narrower base in common
        raise ModelError(f"{path}: damaged or not ONNX ({error}); export again") from None

    def run(images: Array) -> tuple[Array, Array]:
        boxes, scores = session.run(["boxes", "scores"], {"images": images})
        return boxes, scores

    card = Card.from_metadata(session.get_modelmeta().custom_metadata_map, path)
    if resolution not in (None, card.resolution):
        raise ModelError(f"{path}: takes {card.resolution} px only; use the .safetensors file")
    return run, card


def _load_safetensors(path: Path, resolution: int | None) -> tuple[Runtime, Card]:
    from yoloforge.models.storage import load_network

    network = load_network(path).fused()
    if resolution is not None:
        if faults := size_faults("resolution", network.card, resolution):
            raise ModelError(f"{path}: {faults[0]}")
        network.card = replace(network.card, resolution=resolution)
    return in_pytorch(network), network.card
