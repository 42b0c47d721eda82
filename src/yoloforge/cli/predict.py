"""`predict`."""

import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from yoloforge.data.label_export import LabelFormat
from yoloforge.errors import DatasetError, YoloforgeError, listing
from yoloforge.inference.detector import Detector
from yoloforge.inference.predictions import Prediction, predictions
from yoloforge.inference.sources import items_in
from yoloforge.inference.writers import RESULTS_FILE, saved
from yoloforge.utils import console
from yoloforge.utils.files import json_list

_FILES_LISTED = 20


class _Tally:
    """Of all files, and of the first few by themselves."""

    def __init__(self) -> None:
        self.pictures = self.begun = self.unread = 0
        self.found: Counter[str] = Counter()
        self.by_file: dict[Path | None, Counter[str]] = {}

    def add(self, prediction: Prediction) -> None:
        self.pictures += 1
        self.begun += not prediction.frame
        self.found.update(prediction.detections.labels)
        if len(self.by_file) < _FILES_LISTED or prediction.file in self.by_file:
            self.by_file.setdefault(prediction.file, Counter()).update(prediction.detections.labels)

    def fail(self, reason: str) -> None:
        self.unread += 1
        console.warn(reason)


def predict(
    detector: Detector,
    sources: list[Path],
    confidence: float | None,
    out: Path | None,
    labels: LabelFormat | None,
    as_json: bool,
) -> None:
    if labels and not out:
        raise YoloforgeError("--labels needs --out, a new folder for the images and their labels")
    files, tally = sum(1 for _ in items_in(sources, out)), _Tally()
    with ExitStack() as stack:
        bar = stack.enter_context(console.ProgressBar("Detecting in file", files))
        items = items_in(sources, out)
        found = predictions(partial(detector, confidence=confidence), items, tally.fail)
        if out:
            found = stack.enter_context(closing(saved(found, out, labels, detector.spec.classes)))
        emit = stack.enter_context(json_list(sys.stdout)) if as_json else None
        for prediction in found:
            tally.add(prediction)
            note = f"frame {prediction.frame:,}" if prediction.frame else ""
            bar.show(min(tally.begun + tally.unread, files), note)
            if emit:
                emit(prediction.as_json())
    if tally.pictures and not as_json:
        _show(tally, out, labels)
    if tally.unread:
        raise DatasetError(f"{tally.unread:,} of {files:,} files could not be read; see above")


def load(model: str, resolution: int | None = None) -> Detector:
    """From a file, or from the project's MLflow registry."""
    if not model.startswith("models:/"):
        return Detector.load(model, resolution)
    from yoloforge.integrations.mlflow.registry import fetch  # MLflow takes seconds to load
    from yoloforge.integrations.mlflow.store import registry_uri

    if resolution:
        raise YoloforgeError(
            "another resolution needs a .safetensors file, and the registry holds ONNX"
        )
    with tempfile.TemporaryDirectory() as scratch:
        return Detector.load(fetch(registry_uri(), model, Path(scratch)))


def _show(tally: _Tally, out: Path | None, labels: LabelFormat | None) -> None:
    def counted(found: Counter[str]) -> str:
        return ", ".join(f"{n:,} {label}" for label, n in found.most_common()) or "nothing"

    lines = [f"{file}: {counted(found)}" for file, found in tally.by_file.items()]
    if tally.pictures > 1:
        first = " The first files:" * (len(lines) == _FILES_LISTED)
        total = f"In {tally.pictures:,} images and frames: {counted(tally.found)}."
        lines = [total + first + listing(lines)]
    console.say(lines[0])
    if labels:
        console.say(f"{out} is a model-labelled {labels.upper()} dataset, for you to correct.")
    elif out:
        console.say(f"Drawn copies and {RESULTS_FILE} are in {out}.")
    else:
        console.say("Add --out DIR for drawn copies, or --json for the boxes.")
