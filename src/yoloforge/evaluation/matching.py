"""COCO's matching of detections to labels, as arrays, for all that pycocotools cannot tell."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask

from yoloforge.data.shards import Coco
from yoloforge.structures.box_formats import Box, from_xywh

Entries = Sequence[Mapping[str, Any]]
Indices = NDArray[np.intp]
Floats = NDArray[np.float64]

MATCH_IOU = 0.5
IOUS = np.linspace(MATCH_IOU, 0.95, 10)
SIZES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
HIT, FALSE_ALARM, IGNORED = 1, 0, -1


@dataclass(frozen=True)
class Boxes:
    """Labels or detections, by image and then surest first. Images and classes are positions."""

    image: Indices
    category: Indices
    xywh: Floats
    area: Floats
    score: Floats
    crowd: NDArray[np.bool_]

    @classmethod
    def of(cls, entries: Entries, labels: Coco) -> Self:
        images, classes = (
            {entry["id"]: position for position, entry in enumerate(labels[kind])}
            for kind in ("images", "categories")
        )
        entries = [entry for entry in entries if entry["category_id"] in classes]
        xywh = np.array([entry["bbox"] for entry in entries], float).reshape(-1, 4)
        given_area = np.array([entry.get("area", np.nan) for entry in entries], float)
        boxes = cls(
            image=np.array([images[entry["image_id"]] for entry in entries], np.intp),
            category=np.array([classes[entry["category_id"]] for entry in entries], np.intp),
            xywh=xywh,
            area=np.where(np.isnan(given_area), xywh[:, 2] * xywh[:, 3], given_area),
            score=np.array([entry.get("score", 1) for entry in entries], float),
            crowd=np.array([entry.get("iscrowd", 0) for entry in entries], bool),
        )
        return boxes[np.lexsort((-boxes.score, boxes.image))]

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    def box(self, row: int) -> Box:
        return from_xywh(self.xywh[row].tolist())

    def by_image(self, images: int) -> list[Indices]:
        return np.split(np.arange(len(self)), self.image.searchsorted(np.arange(1, images)))[
            :images
        ]

    def in_size(self) -> NDArray[np.bool_]:
        """[size, box]"""
        least, most = np.array(list(SIZES.values())).T[..., None]
        return (least <= self.area) & (self.area <= most)

    def surest(self, limit: int) -> Self:
        """At most `limit` of each class in each image."""
        order = np.lexsort((self.category, self.image))
        keys = (self.image * (self.category.max(initial=0) + 1) + self.category)[order]
        return self[np.sort(order[np.arange(len(self)) - keys.searchsorted(keys) < limit])]


@dataclass(frozen=True)
class Matches:
    labels: Coco
    truth: Boxes
    found: Boxes

    @classmethod
    def of(cls, labels: Coco, results: Entries) -> Self:
        return cls(labels, Boxes.of(labels["annotations"], labels), Boxes.of(results, labels))

    def above(self, confidence: float) -> Self:
        return type(self)(self.labels, self.truth, self.found[self.found.score >= confidence])

    def limited(self, limit: int) -> Self:
        found = self.found.surest(limit)
        return self if len(found) == len(self.found) else type(self)(self.labels, self.truth, found)

    @property
    def images(self) -> int:
        return len(self.labels["images"])

    @cached_property
    def names(self) -> list[str]:
        return [category["name"] for category in self.labels["categories"]]

    def each_image(self) -> Iterator[tuple[Indices, Indices, Floats]]:
        """Its detections, its labels, and their IoU. A crowd's is the detection's share in it."""
        truth, found = self.truth, self.found
        for ours, theirs in zip(
            found.by_image(self.images), truth.by_image(self.images), strict=True
        ):
            overlaps = mask.iou(found.xywh[ours], truth.xywh[theirs], truth.crowd[theirs].tolist())
            yield ours, theirs, np.reshape(overlaps, (len(ours), len(theirs)))

    @cached_property
    def counts(self) -> NDArray[np.bool_]:
        """[size, label]: whether a label is an object to be found."""
        return self.truth.in_size() & ~self.truth.crowd

    @property
    def outcomes(self) -> NDArray[np.int8]:
        """[size, IoU, detection]"""
        return self._matched[0]

    @property
    def label_hit(self) -> Indices:
        """For each detection, the label that it hits at IoU 0.5, or -1."""
        return self._matched[1]

    @cached_property
    def _matched(self) -> tuple[NDArray[np.int8], Indices]:
        """Each detection, surest first, takes the free label of its class that it overlaps most.

        A label that counts comes before one that does not, and a crowd is always free.
        """
        truth, found = self.truth, self.found
        unmatched = np.where(found.in_size(), FALSE_ALARM, IGNORED).astype(np.int8)
        outcomes, hits = unmatched[:, None].repeat(len(IOUS), 1), np.full(len(found), -1)
        free = np.ones((len(SIZES), len(IOUS), len(truth)), bool)
        size, iou = np.ogrid[: len(SIZES), : len(IOUS)]
        for ours, theirs, overlaps in self.each_image():
            close = (overlaps >= MATCH_IOU) & (found.category[ours, None] == truth.category[theirs])
            for row in np.flatnonzero(close.any(1)):
                near, overlap = theirs[close[row]][::-1], overlaps[row, close[row]][::-1]
                is_open = free[..., near] & (overlap >= IOUS[:, None])
                worth = is_open * (overlap + self.counts[:, None, near])
                best, is_matched = near[worth.argmax(-1)], is_open.any(-1)
                is_hit = is_matched & self.counts[size, best]
                outcomes[is_matched, ours[row]] = np.where(is_hit, HIT, IGNORED)[is_matched]
                free[size, iou, best] &= ~is_matched | truth.crowd[best]
                hits[ours[row]] = best[0, 0] if is_hit[0, 0] else -1
        return outcomes, hits
