"""Anchors for a dataset: k-means under IoU distance (YOLOv2), then genetic refinement (YOLOv5).

Sizes are in pixels of an image whose long side is `RESOLUTION`.
"""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from yoloforge.config.schema import AnchorMethod, Params
from yoloforge.data.shards import Split
from yoloforge.models.architectures import PUBLISHED, Anchors, rescaled
from yoloforge.models.decoders import MIN_FIT
from yoloforge.models.spec import ModelSpec
from yoloforge.structures.boxes import area, shape_fit, shape_iou

FORMAT = 1
RESOLUTION = 640

_ENOUGH_RECALL = 0.98
_MIN_SIDE_PX = 2.0
_MOST_BOXES = 20_000
"""Larger datasets are fitted on a sample."""
_STARTS, _MOST_ITERATIONS = 8, 100


@dataclass(frozen=True)
class AnchorSet:
    anchors: Anchors
    mean_iou: float
    """Of each box with the anchor nearest to it in shape."""
    best_possible_recall: float
    """The share of boxes that some anchor can reach."""


def box_sizes(split: Split) -> Tensor:
    """[box, 2]. Crowd regions are not objects, so they are left out."""
    sizes = []
    for index, labels in enumerate(split.labels):
        scale = RESOLUTION / max(split.size(index))
        boxes = (label.box for label in labels if not label.crowd)
        sizes += [((x2 - x1) * scale, (y2 - y1) * scale) for x1, y1, x2, y2 in boxes]
    return torch.tensor(sizes, dtype=torch.float64)


def fit_anchors(
    sizes_wh: Tensor, stock: Anchors, generations: int, seed: int
) -> dict[AnchorMethod, AnchorSet]:
    """The stock anchors, the clustered ones and the refined ones, each rated on all the boxes."""
    generator = torch.Generator().manual_seed(seed)
    sample = sizes_wh[torch.randperm(len(sizes_wh), generator=generator)[:_MOST_BOXES]]
    sample = sample.clamp(min=_MIN_SIDE_PX)
    stock_wh = torch.tensor(stock, dtype=torch.float64).flatten(0, 1)
    clustered = max(
        (kmeans(sample, len(stock_wh), generator) for _ in range(_STARTS)),
        key=lambda anchors_wh: mean_iou(sample, anchors_wh),
    )
    refined = evolve(sample, clustered, generations, generator)

    def rated(anchors_wh: Tensor) -> AnchorSet:
        anchors_wh = anchors_wh.round(decimals=4)
        wait_for_head = shape_fit(sizes_wh, anchors_wh).amax(1) > MIN_FIT
        levels = anchors_wh.view(len(stock), -1, 2).tolist()
        return AnchorSet(
            anchors=tuple(tuple(map(tuple, level)) for level in levels),
            mean_iou=round(mean_iou(sizes_wh, anchors_wh), 4),
            best_possible_recall=round(wait_for_head.double().mean().item(), 4),
        )

    def by_area(anchors_wh: Tensor) -> Tensor:
        return anchors_wh[area(anchors_wh).argsort(stable=True)].round(decimals=2)

    return {
        "stock": rated(stock_wh),
        "k-means": rated(by_area(clustered)),
        "refined": rated(by_area(refined)),
    }


def choose_anchors(sizes_wh: Tensor, params: Params, start: ModelSpec | None) -> dict[str, Any]:
    """The content of anchors.json. With pretrained heads, the stock anchors are theirs.

    Those heads predict sizes as multiples of their anchors, so by default they keep them, unless
    too many boxes are out of their reach.
    """
    family, has_own = PUBLISHED[params.model.name], has_trained_anchors(start)
    origin = start if start and has_own else family
    stock = rescaled(origin.anchors, origin.resolution, RESOLUTION)
    sets = fit_anchors(sizes_wh, stock, params.anchors.generations, params.seed)
    keeps = has_own and sets["stock"].best_possible_recall >= _ENOUGH_RECALL
    method = params.anchors.method or ("stock" if keeps else "refined")
    return {
        "format": FORMAT,
        "resolution": RESOLUTION,
        "method": method,
        "anchors": sets[method].anchors,
        "sets": {name: asdict(rated) for name, rated in sets.items()},
    }


def anchors_for(document: dict[str, Any], resolution: int, start: ModelSpec | None) -> Anchors:
    """In pixels of the input. A network sees pixels, so trained anchors are never rescaled."""
    if start and has_trained_anchors(start) and document["method"] == "stock":
        return start.anchors
    return rescaled(document["anchors"], document["resolution"], resolution)


def has_trained_anchors(start: ModelSpec | None) -> bool:
    return bool(start and start.classes and start.anchors)


def mean_iou(sizes_wh: Tensor, anchors_wh: Tensor) -> float:
    return shape_iou(sizes_wh, anchors_wh).amax(1).mean().item()


def fitness(sizes_wh: Tensor, anchors_wh: Tensor) -> float:
    """The mean of each box's best fit, with a box that no anchor can reach counted as 0."""
    best = shape_fit(sizes_wh, anchors_wh).amax(1)
    return (best * (best > MIN_FIT)).mean().item()


def kmeans(sizes_wh: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Starts as k-means++ does. With fewer distinct sizes than `count`, some anchors repeat."""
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
        previous, anchors_wh = anchors_wh, torch.where(members > 0, sums / members, anchors_wh)
        if anchors_wh.equal(previous):
            break
    return anchors_wh


def evolve(
    sizes_wh: Tensor, anchors_wh: Tensor, generations: int, generator: torch.Generator
) -> Tensor:
    """Mutates the anchors once in each generation, and keeps a child only if it is fitter."""
    best = fitness(sizes_wh, anchors_wh)
    for _ in range(generations):
        strength = 0.1 * torch.rand((), generator=generator)
        noise = torch.randn(anchors_wh.shape, generator=generator)
        mutates = torch.rand(anchors_wh.shape, generator=generator) < 0.9
        child = (anchors_wh * (1 + strength * noise * mutates).clamp(0.3, 3)).clamp(_MIN_SIDE_PX)
        if (score := fitness(sizes_wh, child)) > best:
            anchors_wh, best = child, score
    return anchors_wh
