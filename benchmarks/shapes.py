"""A rectangular export on its test images as they are and turned upright, beside two other inputs.

Turning an image keeps its scale. Choose objects that have no up or down, such as cells.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from PIL import Image

from yoloforge import Detector
from yoloforge.data.shards import Split
from yoloforge.evaluation.coco_scores import score
from yoloforge.export.onnx_file import graph_of, save_onnx
from yoloforge.inference.detector import detect_in_window
from yoloforge.inference.postprocessing import SCORING_CONFIDENCE
from yoloforge.models.weights import load_network
from yoloforge.structures.detections import Detections
from yoloforge.structures.window import Window
from yoloforge.utils import console
from yoloforge.utils.processes import run_program

_TURNS = 20
_SETTLING_S = 0.2
"""The pause before each turn, in which the last contender's threads stop spinning."""

Detect = Callable[[Image.Image, float], Detections]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path, help="after `dvc repro`, on landscape images")
    build = parser.parse_args().project / "build"
    test = Split(build / "dataset", "test")
    exported = Detector.load(build / "export/model.onnx")
    contenders = {
        "the export": exported,
        "shrunk to its rectangle": in_one_input(exported),
        "a square export": as_square(build / "export/model.safetensors"),
    }
    landscapes = list(test.some_images(len(test)))
    portraits = [image.transpose(Image.Transpose.TRANSPOSE) for image in landscapes]
    turned = [e | {"bbox": [e["bbox"][i] for i in (1, 0, 3, 2)]} for e in test.coco["annotations"]]
    cases = (landscapes, test.coco), (portraits, test.coco | {"annotations": turned})

    def ap(detect: Detect, images: list[Image.Image], labels: dict) -> str:
        results = []
        for image, entry in zip(images, test.images, strict=True):
            results += detect(image, SCORING_CONFIDENCE).as_coco(entry["id"], test.class_ids)
        return f"{score(labels, results).scores['ap']:.4f}"

    times = {(name, case): [] for name in contenders for case in (0, 1)}
    for name, case in console.track(_TURNS * list(times), "Timing", _TURNS * len(times)):
        times[name, case].append(milliseconds(contenders[name], cases[case][0]))
    rows = [
        (
            name,
            *(ap(detect, *case) for case in cases),
            *(f"{statistics.median(times[name, case]):.2f}" for case in (0, 1)),
            statistics.median(
                map(float.__truediv__, times[name, 0], times["shrunk to its rectangle", 0])
            ),
        )
        for name, detect in contenders.items()
    ]
    console.say("The usual input is {} by {} px.".format(*exported.spec.input_size))
    header = "landscape AP", "portrait AP", "landscape ms", "portrait ms", "landscape ratio"
    console.table(["input", *header], rows)


def in_one_input(detector: Detector) -> Detect:
    """Return a function that gives every image the usual input, as a runtime of one size does."""

    def detect(image: Image.Image, confidence: float) -> Detections:
        window = Window(image.size, detector.spec.input_size)
        return detect_in_window(detector, image, window, confidence)

    return detect


def as_square(weights: Path) -> Detector:
    """Export a safetensors file's network with a square input, and load that."""
    network = load_network(weights)
    network.spec = replace(network.spec, extent=(1.0, 1.0))
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.onnx")
        save_onnx(graph_of(network), network.spec, file)
        return Detector.load(file)


def milliseconds(detect: Detect, images: list[Image.Image]) -> float:
    """Return the mean time from a decoded image to its boxes."""
    time.sleep(_SETTLING_S)
    began = time.perf_counter()
    for image in images:
        detect(image, 0.25)
    return 1000 * (time.perf_counter() - began) / len(images)


if __name__ == "__main__":
    run_program(main)
