"""Either exported file as one kind of function: a batch of inputs -> boxes and scores."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from yoloforge.config.cross_checks import size_faults
from yoloforge.errors import ModelError
from yoloforge.models.spec import ModelSpec

if TYPE_CHECKING:  # PyTorch is imported where it is used, so that an ONNX model does without it
    from yoloforge.models.network import Network

Array = NDArray[np.float32]
Runtime = Callable[[Array], tuple[Array, Array]]
"""[batch, 3, y, x] -> boxes [batch, slot, 4] and scores [batch, slot, class].

It takes any size that `ModelSpec.input_size_for` gives.
"""


class FixedSizeError(ModelError):
    """The ONNX file runs in its usual input alone."""


def as_input(pixels: NDArray[np.uint8]) -> Array:
    """[batch, y, x, 3] -> [batch, 3, y, x], from 0 to 1."""
    return pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C") / np.float32(255)


def load_runtime(path: Path, resolution: int | None = None) -> tuple[Runtime, ModelSpec]:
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

    from yoloforge.models.network import InferenceModel

    model_for = cache(lambda width, height: InferenceModel(network, (width, height)))

    @torch.no_grad()
    def run(images: Array) -> tuple[Array, Array]:
        boxes, scores = model_for(images.shape[3], images.shape[2])(torch.from_numpy(images))
        return boxes.numpy(), scores.numpy()

    return run


def _session(model: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _load_onnx(path: Path, resolution: int | None) -> tuple[Runtime, ModelSpec]:
    content = path.read_bytes()
    try:
        session = _session(content)
    except Exception as error:  # ONNX Runtime's errors have no narrower base in common
        raise ModelError(f"{path}: damaged or not ONNX ({error}); export again") from None
    spec = ModelSpec.from_metadata(session.get_modelmeta().custom_metadata_map, path)
    if resolution not in (None, spec.resolution):
        raise ModelError(f"{path}: takes {spec.resolution} px only; use the .safetensors file")

    is_dynamic = "width" in session.get_inputs()[0].shape
    for_other_sizes = cache(lambda: dynamic_session(content, spec))

    def run(images: Array) -> tuple[Array, Array]:
        if is_dynamic or images.shape[:1:-1] == spec.input_size:
            return _outputs(session, images)
        if other := for_other_sizes():
            return _outputs(other, images)
        raise FixedSizeError(f"{path} runs at one size only; export it again")

    return run, spec


def dynamic_session(model: bytes, spec: ModelSpec) -> onnxruntime.InferenceSession | None:
    """Loads a rectangular model for any input size, unless its layers take one size alone.

    A square tells. A portrait has as many pixels as a landscape, and might be scrambled unnoticed.
    """
    import onnx  # which only an image of unusual shape waits for

    from yoloforge.inference.dynamic_onnx import with_dynamic_size

    square = np.zeros((1, 3, spec.resolution, spec.resolution), np.float32)
    try:
        session = _session(
            with_dynamic_size(onnx.load_from_string(model), spec).SerializeToString()
        )
        boxes, _ = _outputs(session, square)
    except Exception:  # ONNX Runtime's errors have no narrower base in common
        return None
    return session if len(boxes) == 1 else None


def _outputs(session: onnxruntime.InferenceSession, images: Array) -> tuple[Array, Array]:
    boxes, scores = session.run(["boxes", "scores"], {"images": images})
    return boxes, scores


def _load_safetensors(path: Path, resolution: int | None) -> tuple[Runtime, ModelSpec]:
    from yoloforge.models.weights import load_network

    network = load_network(path).fused()
    if resolution is not None:
        if faults := size_faults("resolution", network.spec, resolution):
            raise ModelError(f"{path}: {faults[0]}")
        network.spec = replace(network.spec, resolution=resolution)
    return in_pytorch(network), network.spec
