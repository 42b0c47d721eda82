"""Turns a trained network into the deployable files, and proves that they agree with it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from yoloforge.config import ExportParams
from yoloforge.data.letterbox import Letterbox
from yoloforge.data.store import Split
from yoloforge.deploy.onnx_files import graph_of, save_onnx
from yoloforge.deploy.runtimes import Array, as_input, in_pytorch, load_runtime
from yoloforge.errors import ModelError
from yoloforge.files import replacing
from yoloforge.models.card import Card
from yoloforge.models.network import Network
from yoloforge.models.storage import save_network

MAX_BOX_DRIFT_PX = 0.05
"""In pixels of the input: half a pixel of an image that is ten times as large."""
MAX_SCORE_DRIFT = 1e-3

_FITTING_SHARE = 0.98
"""Of the training images, those that fit the input at full resolution. Others are scaled to it."""


@dataclass(frozen=True)
class Drift:
    """The largest difference from the trained network, over every slot of every image."""

    box_px: float
    score: float

    @property
    def is_small(self) -> bool:
        return self.box_px <= MAX_BOX_DRIFT_PX and self.score <= MAX_SCORE_DRIFT


def extent_for(card: Card, train: Split) -> tuple[float, float]:
    """The shares of a square's width and height that these images need."""
    sizes = np.array([train.size(index) for index in range(len(train))])
    shares = np.quantile(sizes / sizes.max(1, keepdims=True), _FITTING_SHARE, 0, method="higher")
    # Darknet's passthrough moves values across the map, in a way that depends on its shape.
    return (1.0, 1.0) if card.darknet_reorg else (shares[0].item(), shares[1].item())


def inputs(images: Iterator[Image.Image], card: Card) -> Iterator[Array]:
    """Each image as a batch of one."""
    return (as_input(Letterbox(i.size, card.input_size).pixels(i)[None]) for i in images)


def export(
    trained: Network,
    samples: list[Array],
    weights_file: Path,
    onnx_file: Path,
    params: ExportParams,
) -> onnx.ModelProto:
    """Writes both files, or neither if one drifts from `trained` on `samples`. Gives the graph."""
    fused, run = trained.fused(), in_pytorch(trained)
    batches = list(filter(len, np.split(np.concatenate(samples), [1])))  # of two sizes
    wanted = list(map(run, batches))
    with replacing(weights_file) as weights_draft, replacing(onnx_file) as onnx_draft:
        save_network(fused, weights_draft)
        save_onnx(graph := graph_of(fused, params.opset), fused.card, onnx_draft, nms=params.nms)
        for path, draft in ((weights_file, weights_draft), (onnx_file, onnx_draft)):
            if not (drift := _drift(draft, batches, wanted)).is_small:
                raise ModelError(
                    f"{path} drifts from the trained model: boxes by {drift.box_px:.2g} px (limit "
                    f"{MAX_BOX_DRIFT_PX}) and scores by {drift.score:.2g} (limit "
                    f"{MAX_SCORE_DRIFT}). Nothing was exported; check that training converged"
                )
    return graph


def _drift(exported: Path, batches: list[Array], wanted: list[tuple[Array, Array]]) -> Drift:
    runtime, _ = load_runtime(exported)
    gaps = [
        [np.abs(a - b).max() for a, b in zip(outputs, runtime(batch), strict=True)]
        for batch, outputs in zip(batches, wanted, strict=True)
    ]
    return Drift(*np.max(gaps, axis=0).tolist())
