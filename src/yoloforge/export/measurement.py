"""What a model scores on val, how large its file is, and how long it takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from yoloforge.data.shards import Coco, Split
from yoloforge.evaluation.average_precision import standard_aps
from yoloforge.evaluation.matching import Entries, Matches
from yoloforge.export.latency import runtime_ms
from yoloforge.inference.detector import Detector
from yoloforge.inference.runtimes import Runtime, in_pytorch
from yoloforge.inference.split_results import results_in
from yoloforge.models.network import Network
from yoloforge.models.spec import ModelSpec

MOST_IMAGES = 500
"""The most val images that a file is scored on. All files see the same, so a small gap shows."""

_CPU_GFLOP = 1000
_FEWEST_IMAGES = 32
_TIMING_S = 0.1


@dataclass(frozen=True)
class Measurement:
    """One model file's val scores, size and latency."""

    ap: float | None
    ap50: float | None
    bytes: int
    ms: float
    """The latency of the network alone, for one image, on the CPU."""


def measure_onnx(file: Path, val: Split, indices: Sequence[int]) -> Measurement:
    """Score an ONNX file on the images at `indices`, and time it."""
    detector = Detector.load(file)
    results = results_in(detector, val, indices)
    return _measure(file, detector.runtime, detector.spec, val.subset(indices), results)


def measure_network(
    file: Path, network: Network, val: Split, indices: Sequence[int], results: Entries
) -> Measurement:
    """Score a file's network by its `results` in the images at `indices`, and time it."""
    labels = val.subset(indices)
    image_ids = {image["id"] for image in labels["images"]}
    results = [result for result in results if result["image_id"] in image_ids]
    return _measure(file, in_pytorch(network.cpu()), network.spec, labels, results)


def images_for_a_cpu(gflops: float) -> int:
    """Return how many images a CPU scores with a model of this cost in some seconds."""
    return min(max(round(_CPU_GFLOP / gflops), _FEWEST_IMAGES), MOST_IMAGES)


def _measure(
    file: Path, runtime: Runtime, spec: ModelSpec, labels: Coco, results: Entries
) -> Measurement:
    return Measurement(
        **standard_aps(Matches.of(labels, results)),
        bytes=file.stat().st_size,
        ms=runtime_ms(runtime, spec.input_size, _TIMING_S),
    )
