"""The loss that goes with a model's head, and its gains where the settings leave them open."""

from yoloforge.config.catalogue import HeadName
from yoloforge.config.schema import LossParams
from yoloforge.models.decoders import build_decoder
from yoloforge.models.losses.anchor_free import AnchorFreeLoss
from yoloforge.models.losses.base import Gains, Loss
from yoloforge.models.losses.yolov2 import RegionLoss
from yoloforge.models.losses.yolov7 import Yolov7Loss
from yoloforge.models.spec import ModelSpec

_GAINS: dict[HeadName, tuple[float, float, float]] = {
    "yolov7": (1, 0.25, 0.06),
    "yolov2": (1, 1, 1),
    "anchor-free": (7.5, 0, 0.5),
}
_RELEASED_GAINS = (0.05, 1, 0.5)
"""YOLOv7's, with `per_level`. They are those for 3 levels, 640 px and 80 classes."""


def loss_for(spec: ModelSpec, params: LossParams, side: int | None = None) -> Loss:
    """For inputs of `side`, which is the card's resolution unless given."""
    decoder = build_decoder(spec, (side, side) if side else None)
    assigner = params.assigner_for(spec.head)
    given = params.box, params.objectness, params.classes
    usual = _RELEASED_GAINS if params.per_level else _GAINS[spec.head]
    box, objectness, classes = (g or own for g, own in zip(given, usual, strict=True))
    gains = Gains(box, objectness, classes, params.aux)
    if spec.head != "yolov7":
        return (AnchorFreeLoss if spec.anchor_free else RegionLoss)(decoder, assigner, gains)
    if params.per_level:
        levels = 3 / len(decoder.levels)
        gains = gains._replace(
            box=box * levels,
            objectness=objectness * levels * (spec.resolution / 640) ** 2,
            classes=classes * levels * len(spec.classes) / 80,
        )
    return Yolov7Loss(decoder, assigner, gains, params.per_level, params.label_smoothing)
