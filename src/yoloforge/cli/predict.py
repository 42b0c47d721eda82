"""The `predict` command."""

import sys
from collections import Counter
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from yoloforge.data.label_export import LabelFormat
from yoloforge.errors import DatasetError, YoloforgeError, listing
from yoloforge.inference.detector import Detector
from yoloforge.inference.predictions import Prediction, predict_items
from yoloforge.inference.sources import items_in
from yoloforge.inference.writers import RESULTS_FILE, write_predictions
from yoloforge.utils import console
from yoloforge.utils.files import json_list

_FILES_LISTED = 20


class _Tally:
    """Counts of detections by class: in all files, and in each of the first few."""

    def __init__(self) -> None:
        self.images = 0
        """The number of images and video frames."""
        self.files_begun = 0
        self.files_unread = 0
        self.total: Counter[str] = Counter()
        self.by_file: dict[Path | None, Counter[str]] = {}

    def add(self, prediction: Prediction) -> None:
        labels = prediction.detections.labels
        self.images += 1
        if not prediction.frame:
            self.files_begun += 1
        self.total.update(labels)
        if len(self.by_file) < _FILES_LISTED or prediction.file in self.by_file:
            self.by_file.setdefault(prediction.file, Counter()).update(labels)

    def fail(self, reason: str) -> None:
        self.files_unread += 1
        console.warn(reason)


def predict(
    detector: Detector,
    sources: list[Path],
    confidence: float | None,
    out: Path | None,
    labels: LabelFormat | None,
    as_json: bool,
) -> None:
    """Detect in the sources, print or write the results, and raise if a file was unreadable."""
    if labels and not out:
        raise YoloforgeError("--labels needs --out, a new folder for the images and their labels")
    files = sum(1 for _ in items_in(sources, out))
    tally = _Tally()
    with ExitStack() as stack:
        bar = stack.enter_context(console.ProgressBar("Detecting in file", files))
        items = items_in(sources, out)
        predictions = predict_items(partial(detector, confidence=confidence), items, tally.fail)
        if out:
            written = write_predictions(predictions, out, labels, detector.spec.classes)
            predictions = stack.enter_context(closing(written))
        emit = stack.enter_context(json_list(sys.stdout)) if as_json else None
        for prediction in predictions:
            tally.add(prediction)
            note = f"frame {prediction.frame:,}" if prediction.frame else ""
            bar.show(min(tally.files_begun + tally.files_unread, files), note)
            if emit:
                emit(prediction.as_json())
    if tally.images and not as_json:
        _show(tally, out, labels)
    if tally.files_unread:
        raise DatasetError(
            f"{tally.files_unread:,} of {files:,} files could not be read; see above"
        )


def _show(tally: _Tally, out: Path | None, labels: LabelFormat | None) -> None:
    def counted(counts: Counter[str]) -> str:
        return ", ".join(f"{n:,} {label}" for label, n in counts.most_common()) or "nothing"

    lines = [f"{file}: {counted(counts)}" for file, counts in tally.by_file.items()]
    if tally.images > 1:
        first = " The first files:" if len(lines) == _FILES_LISTED else ""
        total = f"In {tally.images:,} images and frames: {counted(tally.total)}."
        lines = [total + first + listing(lines)]
    console.say(lines[0])
    if labels:
        console.say(f"{out} is a model-labelled {labels.upper()} dataset, for you to correct.")
    elif out:
        console.say(f"Drawn copies and {RESULTS_FILE} are in {out}.")
    else:
        console.say("Add --out DIR for drawn copies, or --json for the boxes.")
