"""Scores a network on the val split while it trains."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import hotcoco
import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed

from yoloforge import console
from yoloforge.data.letterbox import Letterbox
from yoloforge.data.store import Split
from yoloforge.evaluation.detections import SCORING_CONFIDENCE, Detections, select
from yoloforge.models.network import Decoded, Network
from yoloforge.training.decoded import DecodedSplit, as_input

_BATCH = 8


class Validator:
    """Detects as `evaluate` does, but in squares. hotcoco gives pycocotools' AP, faster."""

    def __init__(self, split: Split, resolution: int, cache: Path, workers: int = 1) -> None:
        self._split, self._workers = split, workers
        self._decoded = DecodedSplit.of(split, resolution, cache)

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
        """For each image of this rank's batches, rows of image, x, y, w, h, score and class."""
        own = [i for i in range(len(self._split)) if i // _BATCH % self._workers == rank]
        for index, found in zip(
            own, _detections(network, self._split, self._decoded, own), strict=True
        ):
            corners, far_corners = np.hsplit(found.boxes.astype(float), 2)
            images, sizes = np.full(len(found), index), far_corners - corners
            yield np.column_stack([images, corners, sizes, found.scores, found.classes])


def coco_results(
    network: Network, split: Split, cache: Path, indices: Sequence[int]
) -> list[dict[str, Any]]:
    """The detections in these images, found in batches on the network's device."""
    decoded = DecodedSplit.of(split, network.card.resolution, cache)
    found = _detections(network, split, decoded, indices)
    tracked = console.track(found, f"Detecting in {split.name}", len(indices))
    return [
        result
        for index, detections in zip(indices, tracked, strict=True)
        for result in detections.as_coco(split.images[index]["id"], split.class_ids)
    ]


@torch.no_grad()
def _detections(
    network: Network, split: Split, decoded: DecodedSplit, indices: Sequence[int]
) -> Iterator[Detections]:
    model, device = Decoded(network.fused(), decoded.side), next(network.parameters()).device
    for first in range(0, len(indices), _BATCH):
        batch = indices[first : first + _BATCH]
        outputs = model(as_input(decoded.read(batch).to(device)))
        all_boxes, all_scores = (output.cpu().numpy() for output in outputs)
        for index, boxes, scores in zip(batch, all_boxes, all_scores, strict=True):
            frame = Letterbox.square(split.size(index), decoded.side)
            yield select(boxes, scores, frame, network.card, SCORING_CONFIDENCE)
