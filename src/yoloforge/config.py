"""The settings in params.yaml, as frozen dataclasses. docs/params.md explains each one.

This module needs no library, so that training runs where there is only PyTorch.
`yoloforge.project` checks a user's file against these classes, with pydantic.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

ModelName = Literal["yolov7-tiny", "yolov7"]
FormatName = Literal["coco", "yolo", "voc", "demo"]
AssignerName = Literal["simota", "simota-shared", "static"]

MAX_STRIDE = 32


def _bounded(default: object, **limits: float) -> Any:
    return field(default=default, metadata=limits)


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The three ways in which a model scales."""

    depth: float = _bounded(1.0, gt=0, le=8)
    width: float = _bounded(1.0, gt=0, le=8)
    resolution: int = _bounded(640, ge=2 * MAX_STRIDE, le=4096, multiple_of=MAX_STRIDE)

    def __str__(self) -> str:
        return f"depth {self.depth:g}, width {self.width:g}, {self.resolution} px"


@dataclass(frozen=True, kw_only=True)
class DataParams:
    source: str = _bounded("data/demo.yaml", min_length=1)
    images: str | None = None
    format: FormatName | None = None


@dataclass(frozen=True, kw_only=True)
class ModelParams(Shape):
    name: ModelName = "yolov7-tiny"
    aux: bool = False


@dataclass(frozen=True, kw_only=True)
class AnchorParams:
    generations: int = _bounded(1000, ge=0)


@dataclass(frozen=True, kw_only=True)
class SearchParams:
    trials: int = _bounded(0, ge=0)
    epochs: int = _bounded(4, ge=1)
    depth: tuple[float, ...] = _bounded((1.0,), min_length=1)
    width: tuple[float, ...] = _bounded((1.0,), min_length=1)
    resolution: tuple[int, ...] = _bounded((640,), min_length=1)
    max_gflops: float | None = _bounded(None, gt=0)


@dataclass(frozen=True, kw_only=True)
class AugmentParams:
    mosaic: float = _bounded(1.0, ge=0, le=1)
    mixup: float = _bounded(0.05, ge=0, le=1)
    zoom: float = _bounded(0.4, ge=0, lt=1)
    shift: float = _bounded(0.1, ge=0, le=0.5)
    flip: float = _bounded(0.5, ge=0, le=1)
    hue: float = _bounded(0.015, ge=0, le=0.5)
    saturation: float = _bounded(0.5, ge=0, le=1)
    brightness: float = _bounded(0.3, ge=0, lt=1)
    plain_ending: float = _bounded(0.25, ge=0, le=1)
    max_boxes: int | None = _bounded(None, ge=1)


@dataclass(frozen=True, kw_only=True)
class LossParams:
    assigner: AssignerName = "simota"
    per_level: bool = False
    box: float = _bounded(0.1, gt=0)
    objectness: float = _bounded(1.0, gt=0)
    classes: float = _bounded(0.5, gt=0)
    aux: float = _bounded(0.25, gt=0)
    label_smoothing: float = _bounded(0.0, ge=0, lt=1)


@dataclass(frozen=True, kw_only=True)
class TrainParams:
    epochs: int = _bounded(24, ge=1)
    batch: int = _bounded(8, ge=1)
    workers: int = _bounded(1, ge=1)
    lr: float = _bounded(0.008, gt=0)
    weight_decay: float = _bounded(0.05, ge=0)
    augment: AugmentParams = AugmentParams()
    loss: LossParams = LossParams()

    def __post_init__(self) -> None:
        if self.batch % self.workers:
            raise ValueError(
                f"a batch of {self.batch} does not divide among {self.workers} workers; "
                "make train.batch a multiple of train.workers"
            )


@dataclass(frozen=True, kw_only=True)
class ExportParams:
    opset: int = _bounded(18, ge=18, le=22)


@dataclass(frozen=True, kw_only=True)
class InspectParams:
    confidence: float = _bounded(0.25, ge=0.001, lt=1)


@dataclass(frozen=True, kw_only=True)
class Params:
    seed: int = _bounded(0, ge=0, lt=2**32)
    data: DataParams = DataParams()
    model: ModelParams = ModelParams()
    anchors: AnchorParams = AnchorParams()
    search: SearchParams = SearchParams()
    train: TrainParams = TrainParams()
    export: ExportParams = ExportParams()
    inspect: InspectParams = InspectParams()
