"""The loss that goes with a model's head, and its gains where the settings leave them open."""

from yoloforge.config import HeadName, LossParams
from yoloforge.models.card import Card
from yoloforge.models.grid import grid_of
from yoloforge.training.losses.anchor_free import AnchorFreeLoss
from yoloforge.training.losses.base import Gains, Loss
from yoloforge.training.losses.yolov2 import RegionLoss
from yoloforge.training.losses.yolov7 import Yolov7Loss

_GAINS: dict[HeadName, tuple[float, float, float]] = {
    "yolov7": (1, 0.25, 0.06),
    "yolov2": (1, 1, 1),
    "anchor-free": (7.5, 0, 0.5),
}
_RELEASED_GAINS = (0.05, 1, 0.5)
"""YOLOv7's, with `per_level`. They are those for 3 levels, 640 px and 80 classes."""


def loss_for(card: Card, params: LossParams, side: int | None = None) -> Loss:
    """For inputs of `side`, which is the card's resolution unless given."""
    grid = grid_of(card, (side, side) if side else None)
    assigner = params.assigner_for(card.head)
    given = params.box, params.objectness, params.classes
    usual = _RELEASED_GAINS if params.per_level else _GAINS[card.head]
    box, objectness, classes = (g or own for g, own in zip(given, usual, strict=True))
    gains = Gains(box, objectness, classes, params.aux)
    if card.head != "yolov7":
        return (AnchorFreeLoss if card.anchor_free else RegionLoss)(grid, assigner, gains)
    if params.per_level:
        levels = 3 / len(grid.levels)
        gains = gains._replace(
            box=box * levels,
            objectness=objectness * levels * (card.resolution / 640) ** 2,
            classes=classes * levels * len(card.classes) / 80,
        )
    return Yolov7Loss(grid, assigner, gains, params.per_level, params.label_smoothing)
