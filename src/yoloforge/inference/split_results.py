"""A model's detections in a split's original images, as COCO results."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from yoloforge.data.shards import Split
from yoloforge.inference.postprocessing import SCORING_CONFIDENCE
from yoloforge.structures.detections import Detections
from yoloforge.structures.window import Window
from yoloforge.utils import console

if TYPE_CHECKING:
    from yoloforge.inference.detector import Detector
    from yoloforge.models.network import Network

Detect = Callable[[Split], list[dict[str, Any]]]
"""A function that gives a model's COCO results in a split."""


def results_in(
    detector: "Detector", split: Split, indices: Sequence[int] | None = None
) -> list[dict[str, Any]]:
    """Return a detector's COCO results in all of a split's images, or in those at `indices`."""
    indices = range(len(split)) if indices is None else indices
    pairs = ((index, detector(split.image(index), SCORING_CONFIDENCE)) for index in indices)
    return _as_coco(pairs, split, indices)


def batched_results_in(
    network: "Network", split: Split, indices: Sequence[int] | None = None
) -> list[dict[str, Any]]:
    """Return what `results_in` would, from a network that takes batches on its own device."""
    import torch  # PyTorch takes seconds to load, and an ONNX model does without it.

    from yoloforge.inference.batched import detections

    indices = range(len(split)) if indices is None else indices
    sizes = {index: split.size(index) for index in indices}
    windows = {i: Window(size, network.spec.input_size_for(size)) for i, size in sizes.items()}

    def read(batch: list[int]) -> torch.Tensor:
        return torch.from_numpy(np.stack([windows[i].pixels(split.image(i)) for i in batch]))

    return _as_coco(detections(network, windows, read), split, indices)


def _as_coco(
    pairs: Iterator[tuple[int, Detections]], split: Split, indices: Sequence[int]
) -> list[dict[str, Any]]:
    by_index = dict(console.track(pairs, f"Detecting in {split.name}", len(indices)))
    return [
        result
        for index in indices
        for result in by_index[index].as_coco(split.images[index]["id"], split.class_ids)
    ]
