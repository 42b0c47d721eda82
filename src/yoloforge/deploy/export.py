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
from yoloforge.deploy.runtimes import Array, as_input, load_runtime
from yoloforge.errors import ModelError
from yoloforge.files import replacing
from yoloforge.models.network import Decoded, Network
from yoloforge.models.storage import save_network

MAX_BOX_DRIFT_PX = 0.05
"""In pixels of the input: half a pixel of an image that is ten times as large."""
MAX_SCORE_DRIFT = 1e-3

Sample = tuple[Array, list[Array]]
"""A batch of inputs, and the trained network's boxes and scores for it."""


@dataclass(frozen=True)
class Drift:
    """The largest difference from the trained network, over every slot of every image."""

    box_px: float
    score: float


def export(
    trained: Network, images: list[Image.Image], weights_file: Path, onnx_file: Path, opset: int
) -> dict[Path, Drift]:
    """Writes both files, or neither if one drifts from `trained` on `images`."""
    fused, samples = trained.fused(), _samples(trained, images)
    with replacing(weights_file) as weights_draft, replacing(onnx_file) as onnx_draft:
        save_network(fused, weights_draft)
        write_onnx(fused, onnx_draft, opset)
        drafts = {weights_file: weights_draft, onnx_file: onnx_draft}
        drifts = {path: measure_drift(draft, samples) for path, draft in drafts.items()}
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
def _samples(trained: Network, images: list[Image.Image]) -> list[Sample]:
    """The first image alone and the others together, to try the dynamic batch as well."""
    model, side = Decoded(trained), trained.card.resolution
    pixels = np.stack([Letterbox(image.size, side).pixels(image) for image in images])
    return [
        (batch, [output.numpy() for output in model(torch.from_numpy(batch))])
        for batch in filter(len, np.split(as_input(pixels), [1]))
    ]


def measure_drift(exported: Path, samples: list[Sample]) -> Drift:
    runtime, _ = load_runtime(exported)
    gaps = [
        [np.abs(a - b).max() for a, b in zip(wanted, runtime(batch), strict=True)]
        for batch, wanted in samples
    ]
    return Drift(*np.max(gaps, axis=0).tolist())
