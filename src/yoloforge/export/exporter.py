"""The float files of a trained network, and the drift check that they agree with it."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from PIL import Image

from yoloforge.config.schema import ExportParams
from yoloforge.data.shards import Split
from yoloforge.errors import ModelError
from yoloforge.export.onnx_file import graph_of, save_onnx
from yoloforge.inference.dynamic_onnx import with_dynamic_size
from yoloforge.inference.runtimes import (
    Array,
    dynamic_session,
    in_pytorch,
    load_runtime,
    preprocess,
)
from yoloforge.models.network import Network
from yoloforge.models.spec import ModelSpec
from yoloforge.models.weights import save_network
from yoloforge.structures.window import Window
from yoloforge.utils import console
from yoloforge.utils.files import atomic_write

MAX_BOX_DRIFT_PX = 0.05
"""The most that a box may move, in input pixels: half a pixel of an image ten times as large."""
MAX_SCORE_DRIFT = 1e-3

_FITTING_SHARE = 0.98
"""The share of training images that the usual input must hold. Others get their own input."""


class ExportFiles(NamedTuple):
    """The paths of the float files."""

    weights: Path
    onnx: Path
    dynamic: Path
    """The ONNX file for any size. A square holds any image at its scale, so it is then a copy."""


@dataclass(frozen=True)
class Drift:
    """The largest difference from the trained network, over every slot of every image."""

    box_px: float
    score: float

    @property
    def is_small(self) -> bool:
        return self.box_px <= MAX_BOX_DRIFT_PX and self.score <= MAX_SCORE_DRIFT


def extent_for(spec: ModelSpec, train: Split) -> tuple[float, float]:
    """Return the shares of a square's width and height that the training images need."""
    sizes = np.array([train.size(index) for index in range(len(train))])
    shares = np.quantile(sizes / sizes.max(1, keepdims=True), _FITTING_SHARE, 0, method="higher")
    # Darknet's passthrough moves values across the map, in a way that depends on its shape.
    return (1.0, 1.0) if spec.darknet_reorg else (shares[0].item(), shares[1].item())


def shaped_graph(trained: Network, train: Split, params: ExportParams) -> onnx.ModelProto:
    """Give `trained` the input shape that suits the training images, and return its ONNX graph."""
    square = trained.spec
    if params.rectangle:
        trained.spec = replace(square, extent=extent_for(square, train))
    graph = graph_of(trained.fused(), params.opset)
    if trained.spec.is_square or dynamic_session(graph.SerializeToString(), trained.spec):
        return graph
    console.say(f"The input is square, since the layers of {square.backbone} take one size alone.")
    trained.spec = square
    return graph_of(trained.fused(), params.opset)


def inputs(images: Iterable[Image.Image], size: tuple[int, int]) -> Iterator[Array]:
    """Yield each image as a batch of one input of this size."""
    return (preprocess(image, Window(image.size, size)) for image in images)


def export(
    trained: Network,
    graph: onnx.ModelProto,
    images: list[Image.Image],
    files: ExportFiles,
    *,
    nms: bool,
) -> None:
    """Write all the files, or none if one drifts from `trained` on these images."""
    fused = trained.fused()
    spec = fused.spec
    batches = _drift_batches(images, spec)
    expected = list(map(in_pytorch(trained), batches))
    with ExitStack() as stack:
        drafts = {path: stack.enter_context(atomic_write(path)) for path in files}
        save_network(fused, drafts[files.weights])
        save_onnx(graph, spec, drafts[files.onnx], nms=nms)
        distinct = [files.weights, files.onnx]
        if spec.is_square:
            shutil.copyfile(drafts[files.onnx], drafts[files.dynamic])
        else:
            save_onnx(with_dynamic_size(graph, spec), spec, drafts[files.dynamic], nms=nms)
            distinct.append(files.dynamic)
        for path in distinct:
            drift = _drift(drafts[path], batches, expected)
            if not drift.is_small:
                raise ModelError(
                    f"{path} drifts from the trained model: boxes by {drift.box_px:.2g} px (limit "
                    f"{MAX_BOX_DRIFT_PX}) and scores by {drift.score:.2g} (limit "
                    f"{MAX_SCORE_DRIFT}). Nothing was exported; check that training converged"
                )


def _drift_batches(images: list[Image.Image], spec: ModelSpec) -> list[Array]:
    """Return a batch of the first image, one of the others, and the first in a turned input."""
    first, *others = inputs(images, spec.input_size)
    batches = [first]
    if others:
        batches.append(np.concatenate(others))
    if not spec.is_square:
        batches += inputs(images[:1], spec.input_size[::-1])
    return batches


def _drift(exported: Path, batches: list[Array], expected: list[tuple[Array, Array]]) -> Drift:
    runtime, _ = load_runtime(exported)
    gaps = [
        [np.abs(a - b).max() for a, b in zip(outputs, runtime(batch), strict=True)]
        for batch, outputs in zip(batches, expected, strict=True)
    ]
    return Drift(*np.max(gaps, axis=0).tolist())
