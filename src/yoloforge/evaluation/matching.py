"""COCO's greedy matching of detections (`pred`) to ground-truth labels (`gt`), on arrays.

It agrees with pycocotools, and serves validation, error causes and bootstrap intervals.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask

from yoloforge.data.shards import Coco
from yoloforge.structures.box_formats import Box, from_xywh

Entries = Sequence[Mapping[str, Any]]
"""COCO annotations, or COCO results."""
Ints = NDArray[np.intp]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Outcomes = NDArray[np.int8]
"""HIT (a true positive), FALSE_ALARM (a false positive) or IGNORED, for each detection."""

HIT, FALSE_ALARM, IGNORED = 1, 0, -1
NONE = -1
"""The row that stands for no box."""

MATCH_IOU = 0.5
IOUS = np.linspace(MATCH_IOU, 0.95, 10)
SIZES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
"""COCO's area ranges, in square pixels."""
STANDARD_LIMIT = 100
"""COCO's maxDets: the standard scores count this many detections of each class in an image."""


@dataclass(frozen=True)
class Boxes:
    """Labels or detections, as columns. Images and classes are known by their positions."""

    image: Ints
    category: Ints
    xywh: Floats
    area: Floats
    score: Floats
    crowd: Bools

    @classmethod
    def of(cls, entries: Entries, labels: Coco) -> Self:
        """Return the entries of the classes that `labels` has, in matching order."""
        images = {image["id"]: position for position, image in enumerate(labels["images"])}
        classes = {entry["id"]: position for position, entry in enumerate(labels["categories"])}
        entries = [entry for entry in entries if entry["category_id"] in classes]
        xywh = np.array([entry["bbox"] for entry in entries], float).reshape(-1, 4)
        given_area = np.array([entry.get("area", np.nan) for entry in entries], float)
        return cls(
            image=np.array([images[entry["image_id"]] for entry in entries], np.intp),
            category=np.array([classes[entry["category_id"]] for entry in entries], np.intp),
            xywh=xywh,
            area=np.where(np.isnan(given_area), xywh[:, 2] * xywh[:, 3], given_area),
            score=np.array([entry.get("score", 1) for entry in entries], float),
            crowd=np.array([entry.get("iscrowd", 0) for entry in entries], bool),
        ).in_matching_order()

    @classmethod
    def of_rows(cls, rows: Floats) -> Self:
        """Return detections in matching order, from rows of image, x, y, w, h, score and class."""
        return cls(
            image=rows[:, 0].astype(np.intp),
            category=rows[:, 6].astype(np.intp),
            xywh=rows[:, 1:5],
            area=rows[:, 3] * rows[:, 4],
            score=rows[:, 5],
            crowd=np.zeros(len(rows), bool),
        ).in_matching_order()

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    def in_matching_order(self) -> Self:
        """Return the boxes by image and then highest-scoring first, as all else here assumes."""
        return self[np.lexsort((-self.score, self.image))]

    def box(self, row: int) -> Box:
        return from_xywh(self.xywh[row].tolist())

    def by_image(self, image_count: int) -> list[Ints]:
        """Return the rows of each image."""
        starts = self.image.searchsorted(np.arange(image_count + 1))
        return [np.arange(start, end) for start, end in pairwise(starts.tolist())]

    def in_size(self, size: str) -> Bools:
        """Return whether each box's area is in that range of `SIZES`."""
        least, most = SIZES[size]
        return (least <= self.area) & (self.area <= most)

    def ranks(self) -> Ints:
        """Return each box's rank by score, from 0, among those of its class in its image."""
        groups = self.image * (self.category.max(initial=0) + 1) + self.category
        order = groups.argsort(kind="stable")
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(self)) - groups[order].searchsorted(groups[order])
        return ranks


@dataclass(frozen=True)
class Matches:
    """A dataset's labels and a model's detections, matched when an outcome is first asked for."""

    labels: Coco
    """The COCO document, of which only the images and the categories are read."""
    gt: Boxes
    pred: Boxes
    size: str = "all"
    """The range of `SIZES` that is scored. Labels outside it are ignored."""

    @classmethod
    def of(cls, labels: Coco, results: Entries) -> Self:
        return cls(labels, Boxes.of(labels["annotations"], labels), Boxes.of(results, labels))

    def above(self, confidence: float) -> Self:
        """Return the matches of only the detections that reach `confidence`."""
        return replace(self, pred=self.pred[self.pred.score >= confidence])

    def limited(self) -> Self:
        """Return the matches of only the detections that the standard scores count."""
        is_kept = self.pred.ranks() < STANDARD_LIMIT
        return self if is_kept.all() else replace(self, pred=self.pred[is_kept])

    def at_size(self, size: str) -> Self:
        """Return the matches for one range of `SIZES`."""
        return self if size == self.size else replace(self, size=size)

    @property
    def image_count(self) -> int:
        return len(self.labels["images"])

    @property
    def class_count(self) -> int:
        return len(self.labels["categories"])

    @cached_property
    def class_names(self) -> list[str]:
        return [category["name"] for category in self.labels["categories"]]

    @cached_property
    def is_object(self) -> Bools:
        """Whether each label is an object to be found: in the size range, and no crowd."""
        return self.gt.in_size(self.size) & ~self.gt.crowd

    @property
    def outcomes(self) -> Outcomes:
        """Each detection's outcome at each threshold of `IOUS`: [IoU, detection]."""
        return self._matched[0]

    @property
    def hit_gt(self) -> Ints:
        """The label that each detection hits at IoU 0.5, or NONE."""
        return self._matched[1]

    def each_image(self) -> Iterator[tuple[Ints, Ints, Floats]]:
        """Yield each image's detections, its labels, and their IoUs as [detection, label].

        The IoU with a crowd is the share of the detection that lies in it.
        """
        gt, pred = self.gt, self.pred
        for pred_rows, gt_rows in zip(
            pred.by_image(self.image_count), gt.by_image(self.image_count), strict=True
        ):
            ious = mask.iou(pred.xywh[pred_rows], gt.xywh[gt_rows], gt.crowd[gt_rows].tolist())
            yield pred_rows, gt_rows, np.reshape(ious, (len(pred_rows), len(gt_rows)))

    def _candidate_pairs(self) -> tuple[Ints, Ints, Floats]:
        """Return the detection, label and IoU of each pair that is of one class and could match."""
        pairs = [(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0))]
        for pred_rows, gt_rows, ious in self.each_image():
            rows, columns = (ious >= MATCH_IOU).nonzero()
            pairs.append((pred_rows[rows], gt_rows[columns], ious[rows, columns]))
        preds, gts, ious = map(np.concatenate, zip(*pairs, strict=True))
        same_class = self.pred.category[preds] == self.gt.category[gts]
        return preds[same_class], gts[same_class], ious[same_class]

    @cached_property
    def _matched(self) -> tuple[Outcomes, Ints]:
        """`outcomes` and `hit_gt`, from greedy matching.

        Each detection, highest-scoring first, takes the free label of its class that it overlaps
        most. An object comes before an ignored label, the last label wins a tie, and a crowd is
        always free. Only detections of one class in one image compete, so each turn matches the
        next detection of every such group at once, at all thresholds.
        """
        preds, gts, ious = self._candidate_pairs()
        contenders, contender_of_pair = np.unique(preds, return_inverse=True)
        turns = self.pred[contenders].ranks()[contender_of_pair]
        # Of a detection's pairs, the one that it prefers comes last.
        order = np.lexsort((gts, ious, self.is_object[gts], preds, turns))
        preds, gts, ious = preds[order], gts[order], ious[order]
        turn_starts = turns[order].searchsorted(np.arange(turns.max(initial=-1) + 2))

        unmatched = np.where(self.pred.in_size(self.size), FALSE_ALARM, IGNORED).astype(np.int8)
        outcomes = np.tile(unmatched, (len(IOUS), 1))
        hit_gt = np.full(len(self.pred), NONE)
        is_free = np.ones((len(IOUS), len(self.gt)), bool)
        for start, end in pairwise(turn_starts):
            pairs = np.arange(start, end)
            is_open = is_free[:, gts[pairs]] & (ious[pairs] >= IOUS[:, None])  # [IoU, pair]
            first_pairs = np.flatnonzero(np.diff(preds[pairs], prepend=NONE))
            best = np.maximum.reduceat(np.where(is_open, pairs, NONE), first_pairs, axis=1)
            thresholds, columns = (best != NONE).nonzero()
            taken = best[thresholds, columns]

            is_hit = self.is_object[gts[taken]]
            outcomes[thresholds, preds[taken]] = np.where(is_hit, HIT, IGNORED)
            is_free[thresholds, gts[taken]] = self.gt.crowd[gts[taken]]
            hits_at_50 = taken[is_hit & (thresholds == 0)]
            hit_gt[preds[hits_at_50]] = gts[hits_at_50]
        return outcomes, hit_gt
