"""ONNX Runtime and PyTorch behind one kind of function, from inputs to boxes and scores."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from PIL import Image

from yoloforge.config.cross_checks import size_faults
from yoloforge.config.named_starts import NAMED_STARTS
from yoloforge.errors import ModelError
from yoloforge.models.spec import ModelSpec
from yoloforge.structures.window import Window
from yoloforge.utils.onnx_session import cpu_session

if TYPE_CHECKING:  # PyTorch is imported where it is used, so that an ONNX model does without it.
    from yoloforge.models.network import Network

Array = NDArray[np.float32]
Runtime = Callable[[Array], tuple[Array, Array]]
"""A model as a function: inputs [batch, 3, y, x] -> boxes [batch, slot, 4], and class scores.

The scores are [batch, slot, class]. It takes any size that `ModelSpec.input_size_for` gives.
"""


class FixedSizeError(ModelError):
    """An ONNX file that takes only its usual input size was given another."""


def preprocess(image: Image.Image, window: Window) -> Array:
    """Return a window of an RGB image as a batch of one input: [1, 3, y, x], from 0 to 1."""
    pixels = window.pixels(image)[None]
    return pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C") / np.float32(255)


def load_runtime(path: Path, resolution: int | None = None) -> tuple[Runtime, ModelSpec]:
    """Load either kind of model file, or a named start, and return its runtime and its spec."""
    if str(path) in NAMED_STARTS:
        return _load_in_pytorch(path, resolution)
    loaders = {".onnx": _load_onnx, ".safetensors": _load_in_pytorch}
    if not path.is_file():
        raise ModelError(f"{path}: no such file; `dvc repro` writes models to build/export/")
    if path.suffix.lower() not in loaders:
        raise ModelError(
            f"{path}: a model is a .onnx or .safetensors file; `yoloforge import` converts others"
        )
    return loaders[path.suffix.lower()](path, resolution)


def in_pytorch(network: "Network") -> Runtime:
    """Return the runtime of a network that is on the CPU."""
    import torch

    from yoloforge.models.network import InferenceModel

    model_for = cache(lambda width, height: InferenceModel(network, (width, height)))

    @torch.no_grad()
    def run(images: Array) -> tuple[Array, Array]:
        boxes, scores = model_for(images.shape[3], images.shape[2])(torch.from_numpy(images))
        return boxes.numpy(), scores.numpy()

    return run


def _load_onnx(path: Path, resolution: int | None) -> tuple[Runtime, ModelSpec]:
    content = path.read_bytes()
    try:
        session = cpu_session(content)
    except Exception as error:  # ONNX Runtime's errors have no narrower base in common.
        raise ModelError(f"{path}: damaged or not ONNX ({error}); export again") from None
    spec = ModelSpec.from_metadata(session.get_modelmeta().custom_metadata_map, path)
    if resolution not in (None, spec.resolution):
        raise ModelError(f"{path}: takes {spec.resolution} px only; use the .safetensors file")

    is_dynamic = "width" in session.get_inputs()[0].shape
    for_other_sizes = cache(lambda: dynamic_session(content, spec))

    def run(images: Array) -> tuple[Array, Array]:
        if is_dynamic or images.shape[:1:-1] == spec.input_size:
            return _outputs(session, images)
        if dynamic := for_other_sizes():
            return _outputs(dynamic, images)
        raise FixedSizeError(f"{path} runs at one size only; export it again")

    return run, spec


def dynamic_session(model: bytes, spec: ModelSpec) -> onnxruntime.InferenceSession | None:
    """Load a rectangular model for any input size, or return None if its layers take one alone.

    It is tried on a square. A portrait has as many pixels as a landscape, so a layer of fixed size
    might scramble it without an error.
    """
    import onnx  # This is slow to load, and only an image of unusual shape needs it.

    from yoloforge.inference.dynamic_onnx import with_dynamic_size

    square = np.zeros((1, 3, spec.resolution, spec.resolution), np.float32)
    try:
        dynamic = with_dynamic_size(onnx.load_from_string(model), spec)
        session = cpu_session(dynamic.SerializeToString())
        boxes, _ = _outputs(session, square)
    except Exception:  # ONNX Runtime's errors have no narrower base in common.
        return None
    return session if len(boxes) == 1 else None


def _outputs(session: onnxruntime.InferenceSession, images: Array) -> tuple[Array, Array]:
    boxes, scores = session.run(["boxes", "scores"], {"images": images})
    return boxes, scores


def _load_in_pytorch(path: Path, resolution: int | None) -> tuple[Runtime, ModelSpec]:
    from yoloforge.models.convert.loading import read_weights
    from yoloforge.models.weights import Weights, require_detector

    weights = read_weights(path) if str(path) in NAMED_STARTS else Weights.load(path)
    network = require_detector(weights, path).fused()
    if resolution is not None:
        if faults := size_faults("resolution", network.spec, resolution):
            raise ModelError(f"{path}: {faults[0]}")
        network.spec = replace(network.spec, resolution=resolution)
    return in_pytorch(network), network.spec
