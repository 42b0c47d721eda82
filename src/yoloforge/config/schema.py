"""The settings in params.yaml, as frozen dataclasses. docs/params.md explains each one.

This module needs no library, so that training runs where there is only PyTorch.
`yoloforge.config.loading` checks a user's file against these classes, with pydantic.
"""

import re
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

from yoloforge.config.catalogue import ASSIGNERS_OF, AssignerName, HeadName, ModelName, head_of
from yoloforge.config.named_starts import NAMED_STARTS

FormatName = Literal["coco", "yolo", "voc", "cvat", "labelme", "label-studio", "csv", "demo"]
RepConvPlaces = Literal["nowhere", "heads", "everywhere"]
AnchorMethod = Literal["stock", "k-means", "refined"]
OptimiserName = Literal["muon", "sgd"]
ScheduleName = Literal["linear", "yolov7", "yolov2"]
LatencyDevice = Literal["cpu", "gpu"]
COSTS = {"latency_ms": "ms", "gflops": "GFLOPs", "parameters": "parameters"}
"""The costs that a search can budget, with their units. The first with a budget ranks trials."""

ALL_NORMS = "batch_norm"
"""The entry of `train.freeze` that stands for every pretrained batch-norm layer."""

SWITCHES = ("e_elan", "implicit", "rep_conv")
"""The settings of an `ArchConfig` that replace a field of its `ArchDef`, unless they are None."""


def _bounded(default: object, **limits: float) -> Any:
    """Return a dataclass field whose metadata are constraints that pydantic checks."""
    return field(default=default, metadata=limits)


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The three ways in which the search scales a model."""

    depth: float = _bounded(1.0, gt=0, le=8)
    """The factor on the number of layers in each block. 1 is the published model."""
    width: float = _bounded(1.0, gt=0, le=8)
    """The factor on every layer's channels. 1 is the published model."""
    resolution: int = _bounded(640, ge=64, le=4096, multiple_of=32)
    """The input's longer side in pixels (image size)."""

    def __str__(self) -> str:
        return f"depth {self.depth:g}, width {self.width:g}, {self.resolution} px"

    @property
    def shape(self) -> "Shape":
        """The depth, width and resolution alone, without the fields of a subclass."""
        return Shape(depth=self.depth, width=self.width, resolution=self.resolution)


@dataclass(frozen=True, kw_only=True)
class ArchConfig(Shape):
    """The settings that decide a network's layers."""

    name: ModelName = "yolov7-tiny"
    """The published architecture that the other settings modify."""
    compound: float = _bounded(1.0, gt=0, le=8)
    """The factor on depth, with the widths between blocks following it (compound scaling)."""
    backbone: str | None = _bounded(None, min_length=1)
    """The name of a pretrained timm model, to use in place of the model's own backbone."""
    aux: bool = False
    """Whether to train auxiliary heads (deep supervision), which the export drops."""
    partial_aux: bool = True
    """Whether the auxiliary heads read only one of E-ELAN's two groups."""
    anchor_free: bool = False
    """Whether to use the anchor-free head in place of the model's own."""
    e_elan: bool | None = None
    """Whether every ELAN block is doubled into an E-ELAN. None is as published."""
    implicit: bool | None = None
    """Whether the lead head has YOLOR's implicit knowledge. None is as published."""
    rep_conv: RepConvPlaces | None = None
    """Where re-parameterised convolutions (RepConv) go. None is as published."""

    def reshaped(self, shape: Shape) -> Self:
        """Return a copy with the depth, width and resolution of `shape`."""
        return replace(self, **asdict(shape))

    @property
    def head(self) -> HeadName:
        return head_of(self).name


@dataclass(frozen=True, kw_only=True)
class DataParams:
    """The `data` section of params.yaml."""

    source: str = _bounded("data/demo.yaml", min_length=1)
    """The dataset's folder or zip archive, or its label file."""
    images: str | None = None
    """The images' folder, if they are not with the labels."""
    format: FormatName | None = None
    """The labels' format. None recognises it."""
    classes: dict[str, str | None] | None = None
    """Each class's new name, or None to leave it out. "*" stands for all other classes."""
    group: str | None = _bounded(None, min_length=1)
    """A regular expression: images whose names it matches alike stay in one split."""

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
    """The `model` section of params.yaml."""

    weights: str | None = _bounded(None, min_length=1)
    """The weights to fine-tune from: a named start or a file. None starts from random ones."""

    @property
    def weights_file(self) -> str | None:
        """`weights`, if that is a path and not a start's name."""
        return None if self.weights in NAMED_STARTS else self.weights

    @property
    def brings_weights(self) -> bool:
        """Whether any part of the model starts from pretrained weights."""
        return bool(self.weights or self.backbone)


@dataclass(frozen=True, kw_only=True)
class AnchorParams:
    """The `anchors` section of params.yaml."""

    method: AnchorMethod | None = None
    """How anchors are fitted (auto-anchor). None refines, unless `model.weights` has its own."""
    generations: int = _bounded(1000, ge=0)
    """The number of generations of genetic refinement."""


@dataclass(frozen=True, kw_only=True)
class PretrainParams:
    """The `pretrain` section of params.yaml."""

    epochs: int = _bounded(0, ge=0)
    """The epochs of training the backbone as a classifier. 0 switches that off."""
    source: str | None = _bounded(None, min_length=1)
    """A folder with a folder of images for each class. None crops the training boxes."""
    resolution: int = _bounded(64, ge=64, le=1024, multiple_of=32)
    """The classifier's input side in pixels."""
    high_resolution_epochs: int = _bounded(1, ge=0)
    """The further epochs at twice the resolution."""
    batch: int = _bounded(32, ge=2)
    """The number of images in a step."""
    lr: float = _bounded(0.008, gt=0)
    """The peak learning rate."""


@dataclass(frozen=True, kw_only=True)
class SearchParams:
    """The `search` section of params.yaml."""

    trials: int = _bounded(0, ge=0, le=1000)
    """The most candidates to try. 0 switches the search off."""
    epochs: int = _bounded(4, ge=1)
    """The epochs of the trials that reach the last round."""
    depth: tuple[float, ...] = _bounded((1.0,), min_length=1)
    """The values of `model.depth` to choose from."""
    width: tuple[float, ...] = _bounded((1.0,), min_length=1)
    """The values of `model.width` to choose from."""
    resolution: tuple[int, ...] = _bounded((640,), min_length=1)
    """The values of `model.resolution` to choose from."""
    compound_steps: tuple[float, ...] = ()
    """The numbers of compound-scaling steps to try, in place of the three lists above."""
    others: dict[str, Any] | None = None
    """Further `model` and `train` settings to search, each with a list or a range."""
    max_gflops: float | None = _bounded(None, gt=0)
    """The budget for the exported model's GFLOPs. None is no budget."""
    max_parameters: int | None = _bounded(None, gt=0)
    """The budget for the exported model's number of parameters. None is no budget."""
    max_latency_ms: float | None = _bounded(None, gt=0)
    """The budget for the time that one image takes on this machine. None is no budget."""
    latency_on: LatencyDevice = "cpu"
    """The device on which latency is measured."""
    trials_per_gpu: int = _bounded(1, ge=1, le=32)
    """The number of trials that run on each GPU at once."""

    def __post_init__(self) -> None:
        if any(abs(steps) > 16 for steps in self.compound_steps):
            raise ValueError("compound_steps go from -16 to 16; each nearly doubles the cost")

    @property
    def budgets(self) -> dict[str, float]:
        """The budgets that are set, by their names in `COSTS`."""
        return {name: limit for name in COSTS if (limit := getattr(self, f"max_{name}"))}

    @property
    def cost(self) -> str:
        """The name of the cost by which trials are compared."""
        return next(iter(self.budgets), "gflops")


@dataclass(frozen=True, kw_only=True)
class AugmentParams:
    """The `train.augment` section of params.yaml."""

    mosaic: float = _bounded(1.0, ge=0, le=1)
    """The probability that a sample is a mosaic of four images."""
    mixup: float = _bounded(0.0, ge=0, le=1)
    """The probability that a sample is blended with another of its batch."""
    zoom: float = _bounded(0.25, ge=0, lt=1)
    """Scale jitter: samples are scaled by 1 ± this."""
    shift: float = _bounded(0.1, ge=0, le=0.5)
    """Translation (translate): samples move by up to this fraction of the side."""
    flip: float = _bounded(0.5, ge=0, le=1)
    """The probability of a horizontal flip (fliplr)."""
    hue: float = _bounded(0.015, ge=0, le=0.5)
    """HSV jitter: hue turns by up to this fraction of the colour circle."""
    saturation: float = _bounded(0.25, ge=0, le=1)
    """HSV jitter: saturation is scaled by 1 ± this."""
    brightness: float = _bounded(0.2, ge=0, lt=1)
    """HSV jitter: brightness (value) is scaled by 1 ± this."""
    multi_scale: float = _bounded(0.0, ge=0, le=0.5)
    """Multi-scale training: the input size varies by up to this fraction of the resolution."""
    first_size: float = _bounded(0.6, ge=0.25, le=1)
    """Progressive resizing: the input starts at this fraction of its size, and rises to it."""
    plain_ending: float = _bounded(0.3, ge=0, le=1)
    """Close-mosaic: this last fraction of the steps has no mosaic, mixup or zoom."""
    max_boxes: int | None = _bounded(None, ge=1)
    """The number of boxes that a sample is padded to. None sizes it from the data."""


@dataclass(frozen=True, kw_only=True)
class LossParams:
    """The `train.loss` section of params.yaml."""

    assigner: AssignerName | None = None
    """The label assignment strategy. None is the head's default."""
    per_level: bool = False
    """Whether YOLOv7's loss is averaged on each level, as in its release."""
    box: float | None = _bounded(None, gt=0)
    """The gain (loss weight) of the box term. None is the head's default."""
    objectness: float | None = _bounded(None, gt=0)
    """The gain (loss weight) of the objectness term. None is the head's default."""
    classes: float | None = _bounded(None, gt=0)
    """The gain (loss weight) of the classification term. None is the head's default."""
    aux: float = _bounded(0.25, gt=0)
    """The weight of the auxiliary heads' loss."""
    label_smoothing: float = _bounded(0.0, ge=0, lt=1)
    """Label smoothing: class targets become 1 - this / 2 and this / 2."""

    def assigner_for(self, head: HeadName) -> AssignerName:
        """Return the chosen assigner, or else the default for `head`."""
        return self.assigner or ASSIGNERS_OF[head][0]


@dataclass(frozen=True, kw_only=True)
class SpeedParams:
    """The `train.speed` section of params.yaml."""

    mixed_precision: bool = False
    """Automatic mixed precision (AMP): the layers run in bfloat16, if the device has it."""
    compile: bool = False
    """Whether augmentation, network and loss go through `torch.compile`."""
    cuda_graphs: bool = True
    """Whether a single worker on a GPU replays the step as a CUDA graph."""
    deterministic: bool = True
    """Whether a GPU keeps to kernels whose results repeat to the bit."""


@dataclass(frozen=True, kw_only=True)
class TrainParams:
    """The `train` section of params.yaml."""

    epochs: int = _bounded(24, ge=1)
    """The number of passes over the train split."""
    batch: int = _bounded(8, ge=1)
    """The global batch size: the images in a step, over all workers."""
    workers: int = _bounded(1, ge=1)
    """The number of data-parallel processes (DDP's world size), not of data-loader workers."""
    accumulate: int = _bounded(1, ge=1)
    """Gradient accumulation: the passes in which each worker takes its part of the batch."""
    sync_norm: bool = False
    """SyncBatchNorm: whether batch norm uses the images of all workers."""
    val_every: int = _bounded(1, ge=1)
    """The epochs between validations, counted back from the last."""
    patience: int | None = _bounded(None, ge=1)
    """Early stopping: the epochs to wait for a better val AP. None never stops early."""
    optimiser: OptimiserName = "muon"
    """The optimiser (optimizer)."""
    lr: float = _bounded(0.016, gt=0)
    """The peak learning rate."""
    momentum: float = _bounded(0.9, ge=0, lt=1)
    """The optimiser's Nesterov momentum."""
    schedule: ScheduleName = "linear"
    """The schedule of the learning rate (LR scheduler) and of the EMA."""
    final_lr_factor: float = _bounded(0.0, ge=0, le=1)
    """The fraction of the peak learning rate at which the schedule ends."""
    weight_decay: float = _bounded(0.08, ge=0)
    """The kernels' weight decay: decoupled under Muon, and part of the gradient under SGD."""
    pretrained_lr_factor: float = _bounded(0.0625, gt=0)
    """The factor on the learning rate of pretrained weights (backbone LR multiplier)."""
    freeze: tuple[str, ...] = ()
    """The dotted names of the parts that keep their weights, such as `backbone`, or `ALL_NORMS`."""
    augment: AugmentParams = AugmentParams()
    """The data augmentation."""
    loss: LossParams = LossParams()
    """The label assignment and the loss."""
    speed: SpeedParams = SpeedParams()
    """The precision and the way in which the step is run."""

    def __post_init__(self) -> None:
        if self.batch % self.workers:
            raise ValueError(
                f"a batch of {self.batch} does not divide among {self.workers} workers; "
                "make train.batch a multiple of train.workers"
            )
        per_worker = self.batch // self.workers
        if per_worker % self.accumulate:
            raise ValueError(
                f"a worker's {per_worker} images do not divide into {self.accumulate} passes; "
                "make train.batch a multiple of train.workers times train.accumulate"
            )


@dataclass(frozen=True, kw_only=True)
class ExportParams:
    """The `export` section of params.yaml."""

    opset: int = _bounded(18, ge=18, le=22)
    """The version of the ONNX operator set."""
    rectangle: bool = True
    """Rectangular inference: whether the input has the training images' proportions."""
    nms: bool = False
    """Whether the ONNX files have NMS in the graph, as an output of finished detections."""
    int8: bool = False
    """Whether to also write model.int8.onnx, by post-training quantisation."""
    int8_max_loss: float = _bounded(0.01, ge=0, le=1)
    """The val AP that the INT8 model may lose before the export fails."""


@dataclass(frozen=True, kw_only=True)
class EvaluateParams:
    """The `evaluate` section of params.yaml."""

    resolutions: tuple[int, ...] = ()
    """Further input sizes to score the model at."""


@dataclass(frozen=True, kw_only=True)
class InspectParams:
    """The `inspect` section of params.yaml."""

    confidence: float | None = _bounded(None, ge=0.001, lt=1)
    """The confidence threshold of the error analysis. None is the best F1 on val."""
    folds: int = _bounded(0, ge=0, le=20)
    """The cross-validation folds that find suspect labels in train. 0 checks only val."""

    def __post_init__(self) -> None:
        if self.folds == 1:
            raise ValueError("one fold leaves nothing to train on; make folds 0, or 2 or more")


@dataclass(frozen=True, kw_only=True)
class ClusterParams:
    """The `cluster` section of params.yaml, on which no stage's result depends."""

    address: str | None = None
    """The head of a Ray cluster, as `host:port`. None is this machine alone."""
    storage: str | None = None
    """The absolute path of a folder that all nodes see, or `s3://bucket/folder`."""
    checkpoint_seconds: float = _bounded(30.0, ge=0)
    """The least time between checkpoints, with or without a cluster."""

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
    """All the settings of params.yaml."""

    seed: int = _bounded(0, ge=0, lt=2**32)
    """The seed of the anchors, the search, the initial weights and the augmentation."""
    data: DataParams = DataParams()
    """The dataset, and how to read it."""
    model: ModelParams = ModelParams()
    """The architecture, and the weights that it starts from."""
    anchors: AnchorParams = AnchorParams()
    """The fitting of anchors to the data."""
    search: SearchParams = SearchParams()
    """The search for a model's size and hyperparameters."""
    pretrain: PretrainParams = PretrainParams()
    """The pretraining of the backbone as a classifier."""
    train: TrainParams = TrainParams()
    """The training recipe."""
    export: ExportParams = ExportParams()
    """The export to ONNX."""
    evaluate: EvaluateParams = EvaluateParams()
    """The scoring of the exported model."""
    inspect: InspectParams = InspectParams()
    """The error analysis, and the search for suspect labels."""
    cluster: ClusterParams = ClusterParams()
    """The Ray cluster, and the time between checkpoints."""

    def as_trial(self, **train: Any) -> Self:
        """Return the settings for a trial: one device, no early stopping, and `train`'s changes."""
        on_one_device = replace(self.train, workers=1, sync_norm=False, patience=None, **train)
        return replace(self, train=on_one_device)

    def without_pretraining(self) -> Self:
        """Return these settings with classifier pretraining switched off.

        `train.freeze` is cleared too, unless the model has other pretrained weights to freeze.
        """
        frozen = self.train.freeze if self.model.brings_weights else ()
        return replace(self, pretrain=PretrainParams(), train=replace(self.train, freeze=frozen))
