"""The settings in params.yaml, as frozen dataclasses. docs/params.md explains each one.

This module needs no library, so that training runs where there is only PyTorch.
`yoloforge.config.loading` checks a user's file against these classes, with pydantic.
"""

import re
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

from yoloforge.config.catalogue import ASSIGNERS_OF, AssignerName, HeadName, ModelName

FormatName = Literal["coco", "yolo", "voc", "cvat", "labelme", "label-studio", "csv", "demo"]
RepConvPlaces = Literal["nowhere", "heads", "everywhere"]
AnchorMethod = Literal["stock", "k-means", "refined"]
OptimiserName = Literal["muon", "sgd"]
ScheduleName = Literal["linear", "yolov7", "yolov2"]
LatencyDevice = Literal["cpu", "gpu"]
COSTS = {"latency_ms": "ms", "gflops": "GFLOPs", "parameters": "parameters"}
"""What a search can budget, with its unit. Of several with a budget, the first counts most."""

SWITCHES = ("e_elan", "implicit", "rep_conv")
"""The settings of a `ArchConfig` that replace a field of its blueprint, unless they are None."""


def _bounded(default: object, **limits: float) -> Any:
    return field(default=default, metadata=limits)


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The three ways in which the search scales a model."""

    depth: float = _bounded(1.0, gt=0, le=8)
    width: float = _bounded(1.0, gt=0, le=8)
    resolution: int = _bounded(640, ge=64, le=4096, multiple_of=32)

    def __str__(self) -> str:
        return f"depth {self.depth:g}, width {self.width:g}, {self.resolution} px"

    @property
    def shape(self) -> "Shape":
        return Shape(depth=self.depth, width=self.width, resolution=self.resolution)


@dataclass(frozen=True, kw_only=True)
class ArchConfig(Shape):
    """The settings that decide a network's layers. None is whatever the published model has."""

    name: ModelName = "yolov7-tiny"
    compound: float = _bounded(1.0, gt=0, le=8)
    backbone: str | None = _bounded(None, min_length=1)
    aux: bool = False
    partial_aux: bool = True
    anchor_free: bool = False
    e_elan: bool | None = None
    implicit: bool | None = None
    rep_conv: RepConvPlaces | None = None

    def reshaped(self, shape: Shape) -> Self:
        return replace(self, **asdict(shape))

    @property
    def head(self) -> HeadName:
        if self.anchor_free:
            return "anchor-free"
        return "yolov2" if self.name == "yolov2" else "yolov7"


@dataclass(frozen=True, kw_only=True)
class DataParams:
    source: str = _bounded("data/demo.yaml", min_length=1)
    images: str | None = None
    format: FormatName | None = None
    classes: dict[str, str | None] | None = None
    group: str | None = _bounded(None, min_length=1)

    def __post_init__(self) -> None:
        names = [name for pair in (self.classes or {}).items() for name in pair if name is not None]
        if not all(map(str.strip, names)):
            raise ValueError("classes has an empty name; write null to leave a class out")
        try:
            re.compile(self.group or "")
        except re.error as error:
            raise ValueError(f"group is not a regular expression ({error})") from None


@dataclass(frozen=True, kw_only=True)
class ModelParams(ArchConfig):
    weights: str | None = _bounded(None, min_length=1)

    @property
    def brings_weights(self) -> bool:
        return bool(self.weights or self.backbone)


@dataclass(frozen=True, kw_only=True)
class AnchorParams:
    method: AnchorMethod | None = None
    generations: int = _bounded(1000, ge=0)


@dataclass(frozen=True, kw_only=True)
class PretrainParams:
    epochs: int = _bounded(0, ge=0)
    source: str | None = _bounded(None, min_length=1)
    resolution: int = _bounded(64, ge=64, le=1024, multiple_of=32)
    high_resolution_epochs: int = _bounded(1, ge=0)
    batch: int = _bounded(32, ge=2)
    lr: float = _bounded(0.008, gt=0)


@dataclass(frozen=True, kw_only=True)
class SearchParams:
    trials: int = _bounded(0, ge=0, le=1000)
    epochs: int = _bounded(4, ge=1)
    depth: tuple[float, ...] = _bounded((1.0,), min_length=1)
    width: tuple[float, ...] = _bounded((1.0,), min_length=1)
    resolution: tuple[int, ...] = _bounded((640,), min_length=1)
    compound_steps: tuple[float, ...] = ()
    others: dict[str, Any] | None = None
    max_gflops: float | None = _bounded(None, gt=0)
    max_parameters: int | None = _bounded(None, gt=0)
    max_latency_ms: float | None = _bounded(None, gt=0)
    latency_on: LatencyDevice = "cpu"
    trials_per_gpu: int = _bounded(1, ge=1, le=32)

    def __post_init__(self) -> None:
        if any(abs(steps) > 16 for steps in self.compound_steps):
            raise ValueError("compound_steps go from -16 to 16; each nearly doubles the cost")

    @property
    def budgets(self) -> dict[str, float]:
        return {name: limit for name in COSTS if (limit := getattr(self, f"max_{name}"))}

    @property
    def cost(self) -> str:
        """The one by which trials are compared."""
        return next(iter(self.budgets), "gflops")


@dataclass(frozen=True, kw_only=True)
class AugmentParams:
    mosaic: float = _bounded(1.0, ge=0, le=1)
    mixup: float = _bounded(0.0, ge=0, le=1)
    zoom: float = _bounded(0.25, ge=0, lt=1)
    shift: float = _bounded(0.1, ge=0, le=0.5)
    flip: float = _bounded(0.5, ge=0, le=1)
    hue: float = _bounded(0.015, ge=0, le=0.5)
    saturation: float = _bounded(0.25, ge=0, le=1)
    brightness: float = _bounded(0.2, ge=0, lt=1)
    multi_scale: float = _bounded(0.0, ge=0, le=0.5)
    first_size: float = _bounded(0.6, ge=0.25, le=1)
    plain_ending: float = _bounded(0.3, ge=0, le=1)
    max_boxes: int | None = _bounded(None, ge=1)


@dataclass(frozen=True, kw_only=True)
class LossParams:
    assigner: AssignerName | None = None
    per_level: bool = False
    box: float | None = _bounded(None, gt=0)
    objectness: float | None = _bounded(None, gt=0)
    classes: float | None = _bounded(None, gt=0)
    aux: float = _bounded(0.25, gt=0)
    label_smoothing: float = _bounded(0.0, ge=0, lt=1)

    def assigner_for(self, head: HeadName) -> AssignerName:
        return self.assigner or ASSIGNERS_OF[head][0]


@dataclass(frozen=True, kw_only=True)
class SpeedParams:
    mixed_precision: bool = False
    compile: bool = False
    cuda_graphs: bool = True
    deterministic: bool = True


@dataclass(frozen=True, kw_only=True)
class TrainParams:
    epochs: int = _bounded(24, ge=1)
    batch: int = _bounded(8, ge=1)
    workers: int = _bounded(1, ge=1)
    accumulate: int = _bounded(1, ge=1)
    sync_norm: bool = False
    val_every: int = _bounded(1, ge=1)
    patience: int | None = _bounded(None, ge=1)
    optimiser: OptimiserName = "muon"
    lr: float = _bounded(0.016, gt=0)
    momentum: float = _bounded(0.9, ge=0, lt=1)
    schedule: ScheduleName = "linear"
    final_lr_factor: float = _bounded(0.0, ge=0, le=1)
    weight_decay: float = _bounded(0.08, ge=0)
    pretrained_lr_factor: float = _bounded(0.0625, gt=0)
    freeze: tuple[str, ...] = ()
    augment: AugmentParams = AugmentParams()
    loss: LossParams = LossParams()
    speed: SpeedParams = SpeedParams()

    def __post_init__(self) -> None:
        if self.batch % self.workers:
            raise ValueError(
                f"a batch of {self.batch} does not divide among {self.workers} workers; "
                "make train.batch a multiple of train.workers"
            )
        if (share := self.batch // self.workers) % self.accumulate:
            raise ValueError(
                f"a worker's {share} images do not divide into {self.accumulate} passes; "
                "make train.batch a multiple of train.workers times train.accumulate"
            )


@dataclass(frozen=True, kw_only=True)
class ExportParams:
    opset: int = _bounded(18, ge=18, le=22)
    rectangle: bool = True
    nms: bool = False
    int8: bool = False
    int8_max_loss: float = _bounded(0.01, ge=0, le=1)


@dataclass(frozen=True, kw_only=True)
class EvaluateParams:
    resolutions: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class InspectParams:
    confidence: float | None = _bounded(None, ge=0.001, lt=1)
    folds: int = _bounded(0, ge=0, le=20)

    def __post_init__(self) -> None:
        if self.folds == 1:
            raise ValueError("one fold leaves nothing to train on; make folds 0, or 2 or more")


@dataclass(frozen=True, kw_only=True)
class ClusterParams:
    """Where and how safely the work is done. No stage depends on these."""

    address: str | None = None
    storage: str | None = None
    checkpoint_seconds: float = _bounded(30.0, ge=0)

    def __post_init__(self) -> None:
        # No message repeats a value, which may hold a password.
        if bool(self.address) != bool(self.storage):
            raise ValueError("address and storage go together; set both, or neither")
        if self.address and not re.fullmatch(r"[\w.-]+:\d{1,5}", self.address):
            raise ValueError("address should be the head's host and port, as in 10.0.0.1:6379")
        if self.storage and not re.fullmatch(r"/.*|s3://[^@?:/][^@?:]*", self.storage):
            raise ValueError(
                "storage should be a folder's absolute path, or s3://bucket/folder; "
                "credentials and an endpoint go in the environment"
            )


@dataclass(frozen=True, kw_only=True)
class Params:
    seed: int = _bounded(0, ge=0, lt=2**32)
    data: DataParams = DataParams()
    model: ModelParams = ModelParams()
    anchors: AnchorParams = AnchorParams()
    search: SearchParams = SearchParams()
    pretrain: PretrainParams = PretrainParams()
    train: TrainParams = TrainParams()
    export: ExportParams = ExportParams()
    evaluate: EvaluateParams = EvaluateParams()
    inspect: InspectParams = InspectParams()
    cluster: ClusterParams = ClusterParams()

    def as_trial(self, **train: Any) -> Self:
        """A trial has one device, and runs for as long as it is told."""
        alone = replace(self.train, workers=1, sync_norm=False, patience=None, **train)
        return replace(self, train=alone)

    def without_pretraining(self) -> Self:
        """Only weights that the model brings can then be frozen."""
        frozen = self.train.freeze if self.model.brings_weights else ()
        return replace(self, pretrain=PretrainParams(), train=replace(self.train, freeze=frozen))
