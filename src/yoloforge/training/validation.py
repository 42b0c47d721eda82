"""The scoring of a network on the val split while it trains."""

from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import distributed

from yoloforge.data.shards import Split
from yoloforge.evaluation.average_precision import standard_aps
from yoloforge.evaluation.matching import Boxes, Floats, Matches
from yoloforge.inference.batched import detections
from yoloforge.models.network import Network
from yoloforge.structures.window import Window
from yoloforge.training.loader.cached_dataset import CachedDataset

_IMAGES_IN_TURN = 8
"""Workers take this many images in turn, so the batches are the same however many there are."""


class Validator:
    """A scorer that detects as `evaluate` does, but in square inputs, and gives pycocotools' AP.

    It knows images and classes by position, so neither an id nor a class's name can move a score.
    """

    def __init__(self, split: Split, resolution: int, cache: Path, workers: int = 1) -> None:
        self._split = split
        self._workers = workers
        self._dataset = CachedDataset.of(split, resolution, cache)

    def __call__(self, network: Network) -> tuple[float | None, float | None]:
        """Return AP and AP50, or None for each if the split has no objects.

        Every worker must call it.
        """
        if not self._split.has_objects:
            return None, None
        rows_by_rank: list[Any] = [[] for _ in range(self._workers)]
        rank = distributed.get_rank() if self._workers > 1 else 0
        rows_by_rank[rank] = list(self._detect(network, rank))
        if self._workers > 1:
            distributed.all_gather_object(rows_by_rank, rows_by_rank[rank])
        return self._score(np.concatenate([rows for images in rows_by_rank for rows in images]))

    def _score(self, rows: Floats) -> tuple[float | None, float | None]:
        """Return AP and AP50, from detections as rows of image, x, y, w, h, score and class."""
        images = [{"id": position} for position in range(len(self._split))]
        labels = {"images": images, "categories": self._split.coco["categories"]}
        aps = standard_aps(Matches(labels, self._gt, Boxes.of_rows(rows)))
        return aps["ap"], aps["ap50"]

    @cached_property
    def _gt(self) -> Boxes:
        return Boxes.of(self._split.coco["annotations"], self._split.coco)

    def _detect(self, network: Network, rank: int) -> Iterator[Floats]:
        """Yield the rows of detections, as `_score` takes them, of each of this rank's images."""
        split = self._split
        indices = (i for i in range(len(split)) if i // _IMAGES_IN_TURN % self._workers == rank)
        windows = {index: Window.square(split.size(index), self._dataset.side) for index in indices}
        read = partial(self._dataset.read, pinned=next(network.parameters()).is_cuda)
        for index, pred in detections(network.fused(), windows, read):
            top_left, bottom_right = np.hsplit(pred.boxes.astype(float), 2)
            images = np.full(len(pred), index)
            sizes = bottom_right - top_left
            yield np.column_stack([images, top_left, sizes, pred.scores, pred.classes])
