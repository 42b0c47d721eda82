"""Turns a trained network into the two deployable files, and proves that they agree with it."""

import logging
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxscript  # noqa: F401  (PyTorch exports through it, so the fingerprint must see it)
import torch
from PIL import Image

from yoloforge.data.images import Letterbox
from yoloforge.deploy.runtimes import as_input, load_runtime
from yoloforge.errors import ModelError
from yoloforge.files import replacing
from yoloforge.models.network import Decoded, Network
from yoloforge.models.storage import save_network

MAX_BOX_DRIFT_PX = 0.05
"""In pixels of the input: half a pixel of an image that is ten times as large."""
MAX_SCORE_DRIFT = 1e-3


@dataclass(frozen=True)
class Drift:
    """The largest difference from the trained network, over every slot of every image."""

    box_px: float
    score: float


def export(
    trained: Network, images: list[Image.Image], weights_file: Path, onnx_file: Path, opset: int
) -> dict[Path, Drift]:
    """Writes both files, or neither if one drifts from `trained` on `images`."""
    fused = trained.fused()
    with replacing(weights_file) as weights_draft, replacing(onnx_file) as onnx_draft:
        save_network(fused, weights_draft)
        write_onnx(fused, onnx_draft, opset)
        drifts = {
            weights_file: measure_drift(trained, weights_draft, images),
            onnx_file: measure_drift(trained, onnx_draft, images),
        }
        for path, drift in drifts.items():
            if not (drift.box_px <= MAX_BOX_DRIFT_PX and drift.score <= MAX_SCORE_DRIFT):
                raise ModelError(
                    f"{path} drifts from the trained model: boxes by {drift.box_px:.2g} px (limit "
                    f"{MAX_BOX_DRIFT_PX}) and scores by {drift.score:.2g} (limit "
                    f"{MAX_SCORE_DRIFT}). Nothing was exported; check that training converged"
                )
    return drifts


def write_onnx(network: Network, path: Path, opset: int) -> None:
    side = network.card.resolution
    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            Decoded(network),
            (torch.zeros(2, 3, side, side),),
            input_names=["images"],
            output_names=["boxes", "scores"],
            dynamic_shapes=({0: "batch"},),
            opset_version=opset,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    onnx.helper.set_model_props(model, network.card.to_metadata())
    onnx.save(model, path)


@torch.no_grad()
def measure_drift(trained: Network, exported: Path, images: list[Image.Image]) -> Drift:
    """Runs the first image alone and the others together, to try the dynamic batch as well."""
    runtime, card = load_runtime(exported)
    pixels = np.stack([Letterbox(image.size, card.resolution).pixels(image) for image in images])
    gaps = []
    for batch in filter(len, np.split(as_input(pixels), [1])):
        pairs = zip(Decoded(trained)(torch.from_numpy(batch)), runtime(batch), strict=True)
        gaps.append([np.abs(wanted.numpy() - found).max() for wanted, found in pairs])
    return Drift(*np.max(gaps, axis=0).tolist())
