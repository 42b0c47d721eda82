"""The predictor. `evaluate`, `predict`, MLflow and Python programs all detect through it."""

import os
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from yoloforge.data.label_export import LabelFormat
from yoloforge.inference.postprocessing import postprocess
from yoloforge.inference.predictions import OnError, Prediction, predictions
from yoloforge.inference.runtimes import FixedSizeError, Runtime, as_input, load_runtime
from yoloforge.inference.sources import Source, Sources, as_image, items_in
from yoloforge.inference.writers import saved
from yoloforge.models.spec import ModelSpec
from yoloforge.structures.detections import Detections
from yoloforge.structures.window import Window
from yoloforge.utils import console


class Detector:
    """Finds objects with an exported model: `Detector.load(path)(image)`.

    Wherever `confidence` is left out, it is the model's own, `card.confidence`.
    """

    def __init__(self, runtime: Runtime, spec: ModelSpec) -> None:
        self.runtime, self.spec = runtime, spec
        self._is_fixed = False

    @classmethod
    def load(cls, path: str | os.PathLike[str], resolution: int | None = None) -> "Detector":
        """Takes an .onnx or a .safetensors file. Neither needs any other file.

        The second can also run at another `resolution` than its own.
        """
        return cls(*load_runtime(Path(path), resolution))

    def __call__(self, image: Source, confidence: float | None = None) -> Detections:
        """Takes a path, a PIL image, or a uint8 RGB array of shape [height, width, 3]."""
        confidence = self.spec.confidence if confidence is None else confidence
        if not 0 <= confidence <= 1:
            raise ValueError(f"confidence is {confidence}, but should be from 0 to 1")
        image = as_image(image)
        size = self.spec.input_size if self._is_fixed else self.spec.input_size_for(image.size)
        frame = Window(image.size, size)
        try:
            boxes, scores = self.runtime(as_input(frame.pixels(image)[None]))
        except FixedSizeError as error:  # as a backbone with attention does, in a file of 0.1.0
            console.warn(f"{error}. Until then, images of other shapes are shrunk to fit")
            self._is_fixed = True
            return self(image, confidence)
        return postprocess(boxes[0], scores[0], frame, self.spec, confidence)

    def stream(
        self, sources: Sources, confidence: float | None = None, on_error: OnError = console.warn
    ) -> Iterator[Prediction]:
        """One prediction at a time, for each image and frame of one source or of many.

        A source is an image, a folder or a video. `on_error` hears of each bad file.
        """
        return predictions(partial(self, confidence=confidence), items_in(sources), on_error)

    def save(
        self,
        sources: Sources,
        out: str | os.PathLike[str],
        labels: LabelFormat | None = None,
        confidence: float | None = None,
        on_error: OnError = console.warn,
    ) -> None:
        """Writes drawn copies and detections.json, or with `labels` a dataset in that format."""
        items = items_in(sources, out := Path(out))
        found = predictions(partial(self, confidence=confidence), items, on_error)
        deque(saved(found, out, labels, self.spec.classes), maxlen=0)
