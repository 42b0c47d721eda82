"""Anchors for a dataset: k-means under IoU distance (YOLOv2), then genetic refinement (YOLOv5).

Sizes are in pixels of an image whose long side is `RESOLUTION`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yoloforge.config.catalogue import PUBLISHED, Anchors, rescaled
from yoloforge.config.schema import AnchorMethod, Params
from yoloforge.data.shards import Split
from yoloforge.models.anchors_file import FORMAT, AnchorsDocument, AnchorSet
from yoloforge.models.slots import point_anchors
from yoloforge.models.spec import ModelSpec
from yoloforge.structures.shapes import MIN_FIT, area, shape_fit, shape_iou

Sizes = NDArray[np.float64]
"""Widths and heights, [count, 2]."""

RESOLUTION = 640

_ENOUGH_RECALL = 0.98
_MIN_SIDE_PX = 2.0
_MOST_BOXES = 20_000
"""The size of the sample on which a larger dataset's anchors are fitted."""
_KMEANS_RUNS = 8
_MOST_ITERATIONS = 100


def box_sizes(split: Split) -> Sizes:
    """Return the width and height [box, 2] of the split's boxes, without its crowd regions."""
    sizes = []
    for index, labels in enumerate(split.labels):
        scale = RESOLUTION / max(split.size(index))
        boxes = (label.box for label in labels if not label.crowd)
        sizes += [((x2 - x1) * scale, (y2 - y1) * scale) for x1, y1, x2, y2 in boxes]
    return np.array(sizes, np.float64)


def fit_anchors(
    sizes_wh: Sizes, stock: Anchors, generations: int, seed: int
) -> dict[AnchorMethod, AnchorSet]:
    """Return the stock, the clustered and the refined anchors, each rated on all the boxes."""
    rng = np.random.default_rng(seed)
    sample = rng.permutation(sizes_wh)[:_MOST_BOXES].clip(min=_MIN_SIDE_PX)
    stock_wh = np.array(stock, np.float64).reshape(-1, 2)
    clustered = max(
        (kmeans(sample, len(stock_wh), rng) for _ in range(_KMEANS_RUNS)),
        key=lambda anchors_wh: mean_iou(sample, anchors_wh),
    )
    refined = evolve(sample, clustered, generations, rng)

    def rated(anchors_wh: Sizes) -> AnchorSet:
        anchors_wh = anchors_wh.round(decimals=4)
        is_reachable = shape_fit(sizes_wh, anchors_wh).max(1) > MIN_FIT
        levels = anchors_wh.reshape(len(stock), -1, 2).tolist()
        return AnchorSet(
            anchors=tuple(tuple((w, h) for w, h in level) for level in levels),
            mean_iou=round(mean_iou(sizes_wh, anchors_wh), 4),
            best_possible_recall=round(is_reachable.mean().item(), 4),
        )

    def by_area(anchors_wh: Sizes) -> Sizes:
        return anchors_wh[area(anchors_wh).argsort(stable=True)].round(decimals=2)

    return {
        "stock": rated(stock_wh),
        "k-means": rated(by_area(clustered)),
        "refined": rated(by_area(refined)),
    }


def choose_anchors(sizes_wh: Sizes, params: Params, start: ModelSpec | None) -> AnchorsDocument:
    """Fit anchors to the boxes, choose a set, and return the content of anchors.json.

    With a pretrained head, the stock anchors are its own. It predicts sizes as multiples of them,
    so by default it keeps them, unless too many boxes are out of their reach.
    """
    is_trained = has_trained_anchors(start)
    origin = start if start and is_trained else PUBLISHED[params.model.name]
    # A model published without anchors uses none of the sets, but its box sizes are still plotted.
    anchors = origin.anchors or point_anchors(origin.strides)
    stock = rescaled(anchors, origin.resolution, RESOLUTION)
    sets = fit_anchors(sizes_wh, stock, params.anchors.generations, params.seed)
    keeps_stock = is_trained and sets["stock"]["best_possible_recall"] >= _ENOUGH_RECALL
    method = params.anchors.method or ("stock" if keeps_stock else "refined")
    return {
        "format": FORMAT,
        "resolution": RESOLUTION,
        "method": method,
        "anchors": sets[method]["anchors"],
        "sets": sets,
    }


def anchors_for(document: Mapping[str, Any], resolution: int, start: ModelSpec | None) -> Anchors:
    """Return the anchors that anchors.json chose, in pixels of an input of this resolution.

    A network sees pixels, so a pretrained head's anchors are never rescaled.
    """
    if start and has_trained_anchors(start) and document["method"] == "stock":
        return start.anchors
    return rescaled(document["anchors"], document["resolution"], resolution)


def has_trained_anchors(start: ModelSpec | None) -> bool:
    """Return whether the starting weights bring a head that was trained with anchors."""
    return bool(start and start.classes and start.anchors)


def mean_iou(sizes_wh: Sizes, anchors_wh: Sizes) -> float:
    """Return the mean IoU of each box with the anchor nearest to it in shape."""
    return shape_iou(sizes_wh, anchors_wh).max(1).mean().item()


def fitness(sizes_wh: Sizes, anchors_wh: Sizes) -> float:
    """Return the mean of each box's best fit, counting a box that no anchor can reach as 0."""
    best = shape_fit(sizes_wh, anchors_wh).max(1)
    return (best * (best > MIN_FIT)).mean().item()


def kmeans(sizes_wh: Sizes, count: int, rng: np.random.Generator) -> Sizes:
    """Cluster box sizes under IoU distance, from a k-means++ start.

    With fewer distinct sizes than `count`, some anchors repeat.
    """
    distance = np.ones(len(sizes_wh))
    anchors_wh = sizes_wh[:0]
    for _ in range(count):
        odds = distance**2 + 1e-12
        anchors_wh = np.vstack([anchors_wh, rng.choice(sizes_wh, p=odds / odds.sum())])
        distance = 1 - shape_iou(sizes_wh, anchors_wh).max(1)
    for _ in range(_MOST_ITERATIONS):
        nearest = shape_iou(sizes_wh, anchors_wh).argmax(1)
        members = np.bincount(nearest, minlength=count)[:, None]
        sums = np.column_stack([np.bincount(nearest, sides, count) for sides in sizes_wh.T])
        previous = anchors_wh
        anchors_wh = np.where(members > 0, sums / members.clip(min=1), anchors_wh)
        if np.array_equal(anchors_wh, previous):
            break
    return anchors_wh


def evolve(sizes_wh: Sizes, anchors_wh: Sizes, generations: int, rng: np.random.Generator) -> Sizes:
    """Mutate the anchors once in each generation, and keep a child only if it is fitter."""
    best = fitness(sizes_wh, anchors_wh)
    for _ in range(generations):
        strength = 0.1 * rng.random()
        noise = rng.standard_normal(anchors_wh.shape)
        is_mutated = rng.random(anchors_wh.shape) < 0.9
        factors = (1 + strength * noise * is_mutated).clip(0.3, 3)
        child = (anchors_wh * factors).clip(min=_MIN_SIDE_PX)
        score = fitness(sizes_wh, child)
        if score > best:
            anchors_wh = child
            best = score
    return anchors_wh
