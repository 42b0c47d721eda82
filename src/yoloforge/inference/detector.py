"""The `Detector`, through which `evaluate`, `predict`, MLflow and Python programs all detect."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from PIL import Image

from yoloforge.data.label_export import LabelFormat
from yoloforge.inference.postprocessing import postprocess
from yoloforge.inference.predictions import OnError, Prediction, predict_items
from yoloforge.inference.runtimes import FixedSizeError, Runtime, load_runtime, preprocess
from yoloforge.inference.sources import Source, Sources, as_image, items_in
from yoloforge.inference.writers import write_predictions
from yoloforge.models.spec import ModelSpec
from yoloforge.structures.detections import Detections
from yoloforge.structures.window import Window
from yoloforge.utils import console


class Detector:
    """An exported model that finds objects in images: `Detector.load(path)(image)`.

    Wherever `confidence` is left out, it is the model's own, `spec.confidence`.
    """

    def __init__(self, runtime: Runtime, spec: ModelSpec) -> None:
        self.runtime = runtime
        self.spec = spec
        self._is_fixed_size = False

    @classmethod
    def load(cls, path: str | os.PathLike[str], resolution: int | None = None) -> "Detector":
        """Load an .onnx or a .safetensors file, or a named start such as "yolox-nano".

        All but an .onnx file can also run at another `resolution` than its own.
        """
        return cls(*load_runtime(Path(path), resolution))

    def __call__(self, image: Source, confidence: float | None = None) -> Detections:
        """Detect in a path, a PIL image, or a uint8 RGB array of shape [height, width, 3]."""
        confidence = self.spec.confidence if confidence is None else confidence
        if not 0 <= confidence <= 1:
            raise ValueError(f"confidence is {confidence}, but should be from 0 to 1")
        image = as_image(image)
        size = self.spec.input_size if self._is_fixed_size else self.spec.input_size_for(image.size)
        try:
            return detect_in_window(self, image, Window(image.size, size), confidence)
        except FixedSizeError as error:  # Release 0.1.0 gave backbones with attention a rectangle.
            console.warn(f"{error}. Until then, images of other shapes are shrunk to fit")
            self._is_fixed_size = True
            return self(image, confidence)

    def stream(
        self, sources: Sources, confidence: float | None = None, on_error: OnError = console.warn
    ) -> Iterator[Prediction]:
        """Yield a prediction for each image and video frame of one source or of many.

        A source is an image, a folder or a video. `on_error` is told of each bad file.
        """
        return predict_items(partial(self, confidence=confidence), items_in(sources), on_error)

    def save(
        self,
        sources: Sources,
        out: str | os.PathLike[str],
        labels: LabelFormat | None = None,
        confidence: float | None = None,
        on_error: OnError = console.warn,
    ) -> None:
        """Write drawn copies and detections.json, or with `labels` a dataset in that format."""
        out = Path(out)
        items = items_in(sources, out)
        predictions = predict_items(partial(self, confidence=confidence), items, on_error)
        for _ in write_predictions(predictions, out, labels, self.spec.classes):
            pass


def detect_in_window(
    detector: Detector, image: Image.Image, window: Window, confidence: float
) -> Detections:
    """Return the detections in one window of an RGB image, in pixels of the whole image."""
    boxes, scores = detector.runtime(preprocess(image, window))
    return postprocess(boxes[0], scores[0], window, detector.spec, confidence).to_image(window)
