"""What a model scores on val, how large its file is, and how long it takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from yoloforge.data.shards import Coco, Split
from yoloforge.evaluation.average_precision import standard_aps
from yoloforge.evaluation.matching import Entries, Matches
from yoloforge.export.latency import milliseconds
from yoloforge.inference.detector import Detector
from yoloforge.inference.runtimes import in_pytorch
from yoloforge.inference.split_results import results_in
from yoloforge.models.cost import cost_of
from yoloforge.models.network import Network
from yoloforge.models.spec import ModelSpec

MOST_IMAGES = 500
"""Each model sees the same ones, so these tell a small difference between two."""

_CPU_GFLOP, _FEWEST_IMAGES = 1000, 32
_TIMING_S = 0.3


@dataclass(frozen=True)
class Measurement:
    ap: float | None
    ap50: float | None
    bytes: int
    ms: float
    """The latency of the network alone, for one image, on the CPU."""


def measure(file: Path, val: Split, indices: Sequence[int]) -> Measurement:
    """Scores an ONNX file on these images, and times it."""
    detector = Detector.load(file)
    return _measurement(file, detector, val.part(indices), results_in(detector, val, indices))


def measure_network(
    file: Path, network: Network, val: Split, indices: Sequence[int], results: Entries
) -> Measurement:
    """Scores the network of that file by its results in these images, and times it."""
    labels = val.part(indices)
    ids = {image["id"] for image in labels["images"]}
    detector = Detector(in_pytorch(network.cpu()), network.spec)
    return _measurement(file, detector, labels, [r for r in results if r["image_id"] in ids])


def images_for_a_cpu(spec: ModelSpec) -> int:
    """How many images a CPU scores with this model in some seconds."""
    return min(max(round(_CPU_GFLOP / cost_of(spec).gflops), _FEWEST_IMAGES), MOST_IMAGES)


def _measurement(file: Path, detector: Detector, labels: Coco, results: Entries) -> Measurement:
    grey = np.full((1, 3, *detector.spec.input_size[::-1]), 0.5, np.float32)
    return Measurement(
        **standard_aps(Matches.of(labels, results)),
        bytes=file.stat().st_size,
        ms=milliseconds(lambda: detector.runtime(grey), _TIMING_S),
    )
