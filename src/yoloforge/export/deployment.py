"""The whole export: from trained weights to deployable files, each scored on val and timed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from yoloforge.config.schema import ExportParams
from yoloforge.data.shards import Split
from yoloforge.errors import ParamsError
from yoloforge.evaluation.average_precision import best_confidence
from yoloforge.evaluation.matching import Matches
from yoloforge.export.exporter import ExportFiles, export, shaped_graph
from yoloforge.export.latency import processor
from yoloforge.export.measurement import (
    MOST_IMAGES,
    Measurement,
    images_for_a_cpu,
    measure_network,
    measure_onnx,
)
from yoloforge.export.records import FORMAT, ExportLatencies, ExportScores
from yoloforge.inference.split_results import batched_results_in
from yoloforge.models.cost import Cost, cost_of
from yoloforge.models.spec import ModelSpec
from yoloforge.models.weights import load_network

_DRIFT_IMAGES = 8


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """What was exported, and how each file did."""

    spec: ModelSpec
    cost: Cost
    measurements: dict[str, Measurement]
    """The measurements of "unfused", "fused", "ONNX" and perhaps "INT8"."""
    images: int
    """The number of val images that each file was scored on."""
    is_confidence_tuned: bool
    """Whether val had hits by which to choose the default confidence."""
    int8_loss: float | None
    """The val AP that INT8 loses, if it was asked for."""

    def scores(self, file_names: Mapping[str, str]) -> ExportScores:
        """Return the content of scores.json, given the name of each measured file."""
        return {
            "format": FORMAT,
            "images": self.images,
            "models": {
                name: {"file": file_names[name], "bytes": m.bytes, "ap": m.ap, "ap50": m.ap50}
                for name, m in self.measurements.items()
            },
            "gflops": round(self.cost.gflops, 4),
            "parameters": self.cost.deploy_parameters,
        }

    def latencies(self) -> ExportLatencies:
        """Return the content of latency.json."""
        times = {name: measurement.ms for name, measurement in self.measurements.items()}
        return {"format": FORMAT, "on": processor(), "ms": times}


def export_and_measure(
    weights: Path,
    train: Split,
    val: Split,
    params: ExportParams,
    *,
    files: ExportFiles,
    int8_file: Path,
    device: torch.device,
    has_gpu: bool,
) -> Deployment:
    """Write the deployable files of trained `weights`, then score and time each.

    PyTorch scores on `device`, and ONNX Runtime on the CPU. So that a machine with a GPU does not
    wait for its CPU, the files are there scored on only as many images as the CPU has time for.
    """
    if params.int8 and not val.has_objects:
        raise ParamsError("export.int8: is checked on the val split, which has no boxes; add some")
    trained = load_network(weights)
    graph = shaped_graph(trained, train, params)

    indices = val.spaced_indices(MOST_IMAGES)
    results = batched_results_in(trained.to(device), val, indices)
    confidence = best_confidence(Matches.of(val.subset(indices), results))
    trained.spec = replace(trained.spec, confidence=confidence or trained.spec.confidence)
    export(trained.cpu(), graph, list(train.some_images(_DRIFT_IMAGES)), files, nms=params.nms)

    cost = cost_of(trained)
    if has_gpu and not params.int8:  # INT8's small loss takes many images to tell.
        step = math.ceil(len(indices) / images_for_a_cpu(cost.gflops))
        indices = indices[:: step or 1]
    fused = load_network(files.weights)
    fused_results = batched_results_in(fused.to(device), val, indices)
    measurements = {
        "unfused": measure_network(weights, trained, val, indices, results),
        "fused": measure_network(files.weights, fused, val, indices, fused_results),
        "ONNX": measure_onnx(files.onnx, val, indices),
    }
    int8_loss = None
    if params.int8:
        from yoloforge.export.int8 import export_int8  # The quantiser takes a second to load.

        measurements["INT8"], int8_loss = export_int8(
            graph, fused.spec, measurements["ONNX"], train, val, int8_file, params
        )
    return Deployment(
        spec=fused.spec,
        cost=cost,
        measurements=measurements,
        images=len(indices),
        is_confidence_tuned=bool(confidence),
        int8_loss=int8_loss,
    )
