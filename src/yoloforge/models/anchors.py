"""Anchors for a dataset: k-means under IoU distance (YOLOv2), then genetic refinement (YOLOv5).

Sizes are in pixels of an image whose long side is `RESOLUTION`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from yoloforge.config.catalogue import PUBLISHED, Anchors, rescaled
from yoloforge.config.schema import AnchorMethod, Params
from yoloforge.data.shards import Split
from yoloforge.models.anchors_file import FORMAT, AnchorsDocument, AnchorSet
from yoloforge.models.slots import point_anchors
from yoloforge.models.spec import ModelSpec
from yoloforge.structures.boxes import MIN_FIT, area, shape_fit, shape_iou

RESOLUTION = 640

_ENOUGH_RECALL = 0.98
_MIN_SIDE_PX = 2.0
_MOST_BOXES = 20_000
"""The size of the sample on which a larger dataset's anchors are fitted."""
_KMEANS_RUNS = 8
_MOST_ITERATIONS = 100


def box_sizes(split: Split) -> Tensor:
    """Return the width and height [box, 2] of the split's boxes, without its crowd regions."""
    sizes = []
    for index, labels in enumerate(split.labels):
        scale = RESOLUTION / max(split.size(index))
        boxes = (label.box for label in labels if not label.crowd)
        sizes += [((x2 - x1) * scale, (y2 - y1) * scale) for x1, y1, x2, y2 in boxes]
    return torch.tensor(sizes, dtype=torch.float64)


def fit_anchors(
    sizes_wh: Tensor, stock: Anchors, generations: int, seed: int
) -> dict[AnchorMethod, AnchorSet]:
    """Return the stock, the clustered and the refined anchors, each rated on all the boxes."""
    generator = torch.Generator().manual_seed(seed)
    sample = sizes_wh[torch.randperm(len(sizes_wh), generator=generator)[:_MOST_BOXES]]
    sample = sample.clamp(min=_MIN_SIDE_PX)
    stock_wh = torch.tensor(stock, dtype=torch.float64).flatten(0, 1)
    clustered = max(
        (kmeans(sample, len(stock_wh), generator) for _ in range(_KMEANS_RUNS)),
        key=lambda anchors_wh: mean_iou(sample, anchors_wh),
    )
    refined = evolve(sample, clustered, generations, generator)

    def rated(anchors_wh: Tensor) -> AnchorSet:
        anchors_wh = anchors_wh.round(decimals=4)
        is_reachable = shape_fit(sizes_wh, anchors_wh).amax(1) > MIN_FIT
        levels = anchors_wh.view(len(stock), -1, 2).tolist()
        return AnchorSet(
            anchors=tuple(tuple(map(tuple, level)) for level in levels),
            mean_iou=round(mean_iou(sizes_wh, anchors_wh), 4),
            best_possible_recall=round(is_reachable.double().mean().item(), 4),
        )

    def by_area(anchors_wh: Tensor) -> Tensor:
        return anchors_wh[area(anchors_wh).argsort(stable=True)].round(decimals=2)

    return {
        "stock": rated(stock_wh),
        "k-means": rated(by_area(clustered)),
        "refined": rated(by_area(refined)),
    }


def choose_anchors(sizes_wh: Tensor, params: Params, start: ModelSpec | None) -> AnchorsDocument:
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


def mean_iou(sizes_wh: Tensor, anchors_wh: Tensor) -> float:
    """Return the mean IoU of each box with the anchor nearest to it in shape."""
    return shape_iou(sizes_wh, anchors_wh).amax(1).mean().item()


def fitness(sizes_wh: Tensor, anchors_wh: Tensor) -> float:
    """Return the mean of each box's best fit, counting a box that no anchor can reach as 0."""
    best = shape_fit(sizes_wh, anchors_wh).amax(1)
    return (best * (best > MIN_FIT)).mean().item()


def kmeans(sizes_wh: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Cluster box sizes under IoU distance, from a k-means++ start.

    With fewer distinct sizes than `count`, some anchors repeat.
    """
    distance = sizes_wh.new_ones(len(sizes_wh))
    anchors_wh = sizes_wh[:0]
    for _ in range(count):
        pick = torch.multinomial(distance.square() + 1e-12, 1, generator=generator)
        anchors_wh = torch.cat([anchors_wh, sizes_wh[pick]])
        distance = 1 - shape_iou(sizes_wh, anchors_wh).amax(1)
    for _ in range(_MOST_ITERATIONS):
        nearest = shape_iou(sizes_wh, anchors_wh).argmax(1)
        members = nearest.bincount(minlength=count)[:, None]
        sums = torch.zeros_like(anchors_wh).index_add_(0, nearest, sizes_wh)
        previous = anchors_wh
        anchors_wh = torch.where(members > 0, sums / members, anchors_wh)
        if anchors_wh.equal(previous):
            break
    return anchors_wh


def evolve(
    sizes_wh: Tensor, anchors_wh: Tensor, generations: int, generator: torch.Generator
) -> Tensor:
    """Mutate the anchors once in each generation, and keep a child only if it is fitter."""
    best = fitness(sizes_wh, anchors_wh)
    for _ in range(generations):
        strength = 0.1 * torch.rand((), generator=generator)
        noise = torch.randn(anchors_wh.shape, generator=generator)
        is_mutated = torch.rand(anchors_wh.shape, generator=generator) < 0.9
        factors = (1 + strength * noise * is_mutated).clamp(0.3, 3)
        child = (anchors_wh * factors).clamp(_MIN_SIDE_PX)
        score = fitness(sizes_wh, child)
        if score > best:
            anchors_wh = child
            best = score
    return anchors_wh
