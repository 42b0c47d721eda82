"""Scores a network on the val split while it trains."""

from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import hotcoco
import numpy as np
from numpy.typing import NDArray
from torch import distributed

from yoloforge.data.shards import Split
from yoloforge.inference.batched import detections
from yoloforge.models.network import Network
from yoloforge.structures.window import Window
from yoloforge.training.loader.cached_dataset import CachedDataset

_IMAGES_IN_TURN = 8
"""For each worker, so that the batches are the same however many workers there are."""


class Validator:
    """Detects as `evaluate` does, but in squares. hotcoco gives pycocotools' AP, faster."""

    def __init__(self, split: Split, resolution: int, cache: Path, workers: int = 1) -> None:
        self._split, self._workers = split, workers
        self._decoded = CachedDataset.of(split, resolution, cache)

    def __call__(self, network: Network) -> tuple[float | None, float | None]:
        """AP and AP50, which are undefined if the split has no objects. Every worker calls it."""
        if not self._split.has_objects:
            return None, None
        shares: list[Any] = [[] for _ in range(self._workers)]
        rank = distributed.get_rank() if self._workers > 1 else 0
        shares[rank] = list(self._detect(network, rank))
        if self._workers > 1:
            distributed.all_gather_object(shares, shares[rank])
        if not len(results := np.concatenate([rows for share in shares for rows in share])):
            return 0.0, 0.0
        scorer = hotcoco.COCOeval(self._labels, self._labels.load_res(results), "bbox")
        scorer.evaluate()
        scorer.accumulate()
        scorer.summary_lines()
        scores = scorer.get_results()
        return round(scores["AP"], 6), round(scores["AP50"], 6)

    @cached_property
    def _labels(self) -> hotcoco.COCO:
        """With images and classes known by position, as a float cannot hold every id."""
        coco = self._split.coco
        images, classes = (
            {entry["id"]: position for position, entry in enumerate(coco[kind])}
            for kind in ("images", "categories")
        )
        annotations = [
            entry
            | {"image_id": images[entry["image_id"]], "category_id": classes[entry["category_id"]]}
            for entry in coco["annotations"]
        ]
        return hotcoco.COCO(
            {
                "images": [entry | {"id": n} for n, entry in enumerate(coco["images"])],
                "categories": [entry | {"id": n} for n, entry in enumerate(coco["categories"])],
                "annotations": annotations,
            }
        )

    def _detect(self, network: Network, rank: int) -> Iterator[NDArray[np.float64]]:
        """For each of this rank's images, rows of image, x, y, w, h, score and class."""
        split, decoded = self._split, self._decoded
        own = (i for i in range(len(split)) if i // _IMAGES_IN_TURN % self._workers == rank)
        frames = {index: Window.square(split.size(index), decoded.side) for index in own}
        read = partial(decoded.read, pinned=next(network.parameters()).is_cuda)
        for index, found in detections(network.fused(), frames, read):
            corners, far_corners = np.hsplit(found.boxes.astype(float), 2)
            images, sizes = np.full(len(found), index), far_corners - corners
            yield np.column_stack([images, corners, sizes, found.scores, found.classes])
