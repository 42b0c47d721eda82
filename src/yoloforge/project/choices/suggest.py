"""Settings that suit a dataset, weights and the hardware, for `yoloforge init` to write down.

They follow from counts and from what the hardware is, never from a timing, so two projects made
alike on one machine are the same. Only a number of minutes to fill brings in the clock.
"""

import bisect
import math
import statistics
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from yoloforge.config.catalogue import round_to_stride
from yoloforge.config.schema import ModelParams, Params, TrainParams
from yoloforge.data.records import CheckedImage
from yoloforge.models.convert.compatibility import fixed_settings
from yoloforge.models.spec import ModelSpec
from yoloforge.project.choices import batching
from yoloforge.project.choices.forecast import StepTimeModel, Workload
from yoloforge.training.devices import Hardware
from yoloforge.training.memory import Footprint

BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"
"""The timm backbone that a new project gets, unless the user names a model or weights."""

_TYPICAL_BOX_PX = 32
"""The side that the median box should have in the input: four cells at stride 8."""
_MIN_EPOCHS = 12
_MAX_EPOCHS = 300
_VALIDATION_FRACTION = 1 / 20
"""The fraction of all the images that pass through the network that should be val's."""
_STEPS_WORTH_COMPILING = 100_000
"""The shortest run that repays `torch.compile`, which takes minutes for each input size."""


@dataclass(frozen=True)
class _ModelSize:
    """A size of model, and the steps that it needs from scratch."""

    depth: float
    width: float
    min_side: int
    max_side: int
    steps: int


_ON_A_GPU = _ModelSize(depth=1.0, width=1.0, min_side=320, max_side=640, steps=6000)
_ON_CPUS = {  # keyed by the fewest core-minutes that suit each size
    0: _ModelSize(depth=0.5, width=0.25, min_side=256, max_side=288, steps=1500),
    10: _ModelSize(depth=0.5, width=0.25, min_side=320, max_side=416, steps=3000),
    60: _ModelSize(depth=1.0, width=0.5, min_side=320, max_side=512, steps=6000),
}
_DEFAULT_MINUTES = 10


def usual_model(*, on_gpu: bool) -> ModelParams:
    """Return the model that `for_data` picks for small objects, on a GPU or on two cores."""
    size = _when_pretrained(_ON_A_GPU if on_gpu else _ON_CPUS[10])
    return ModelParams(
        backbone=BACKBONE, depth=size.depth, width=size.width, resolution=size.max_side
    )


def _when_pretrained(size: _ModelSize) -> _ModelSize:
    """Adapt a size to pretrained weights, which need fewer steps and a wider neck."""
    return replace(size, width=max(size.width, 0.5), steps=size.steps // 2)


def for_weights(source: ModelSpec) -> dict[str, Any]:
    """Return the settings that pretrained weights fix. The search keeps only the resolution."""
    fixed = fixed_settings(source) | {"anchor_free": source.anchor_free}
    searched = {f"search.{name}": [fixed[name]] for name in ("depth", "width") if name in fixed}
    # A trained detector knows its objects at full size, and small inputs would only unteach it.
    full_size = {"train.augment.first_size": 1.0} if source.classes else {}
    return {f"model.{name}": value for name, value in fixed.items()} | searched | full_size


def for_demo(params: Params) -> dict[str, Any]:
    """Return the settings that adapt the demo to a model other than its own.

    Such a model gets the nearest resolutions that it takes, and no budget.
    """
    model = params.model
    sides = params.search.resolution
    if model.name == ModelParams.name and not (model.brings_weights or model.anchor_free):
        return {}
    return {
        "model.resolution": round_to_stride(model.resolution, model.name),
        "search.resolution": sorted({round_to_stride(side, model.name) for side in sides}),
        "search.max_gflops": None,
    }


def for_data(
    train: list[CheckedImage],
    params: Params,
    given: Collection[str],
    minutes: float | None,
    hardware: Hardware,
) -> dict[str, Any]:
    """Return the model, batch and epochs that suit the train split, by dotted name.

    The settings named in `given` are the user's, and the others are chosen around them.
    """
    model = params.model
    core_minutes = hardware.cores * (minutes or _DEFAULT_MINUTES)
    on_cpus = _ON_CPUS[max(least for least in _ON_CPUS if least <= core_minutes)]
    size = _ON_A_GPU if hardware.gpus else on_cpus
    picks_backbone = not {"model.name", "model.backbone", "model.weights"} & set(given)
    backbone = BACKBONE if picks_backbone else model.backbone
    if backbone or model.weights:
        size = _when_pretrained(size)

    def given_or(name: str, value: Any) -> Any:
        return reduce(getattr, name.split("."), params) if name in given else value

    resolution = given_or("model.resolution", _input_side(train, size))
    model = replace(
        model,
        backbone=backbone,
        depth=given_or("model.depth", size.depth),
        width=given_or("model.width", size.width),
        resolution=round_to_stride(resolution, model.name),
    )
    is_mixed = given_or("train.speed.mixed_precision", hardware.has_bfloat16)
    speed = replace(params.train.speed, mixed_precision=is_mixed and hardware.has_bfloat16)
    batch = _batching(train, model, replace(params.train, speed=speed), given, hardware)
    epochs = round(size.steps / max(1, len(train) // batch["train.batch"]))
    sides = {round_to_stride(model.resolution + step, model.name) for step in (-64, 0, 64)}
    return {
        **{f"model.{n}": getattr(model, n) for n in ("backbone", "depth", "width", "resolution")},
        "search.trials": 0,
        "search.width": [model.width / 2, model.width, min(model.width * 2, 8)],
        "search.resolution": sorted(sides),
        "search.max_gflops": None,
        "train.epochs": min(max(epochs, _MIN_EPOCHS), _MAX_EPOCHS),
        **batch,
        "train.speed.mixed_precision": is_mixed,
    }


def _input_side(train: list[CheckedImage], size: _ModelSize) -> float:
    """Return the input side at which the median box is large enough, within the size's limits."""
    box_side = statistics.median(
        math.sqrt((x2 - x1) * (y2 - y1)) / max(image.size)
        for image in train
        for x1, y1, x2, y2 in (label.box for label in image.labels if not label.crowd)
    )
    image_side = statistics.median(max(image.size) for image in train)
    return min(max(_TYPICAL_BOX_PX / box_side, size.min_side), size.max_side, image_side)


def _batching(
    images: list[CheckedImage],
    model: ModelParams,
    train: TrainParams,
    given: Collection[str],
    hardware: Hardware,
) -> dict[str, int]:
    if not hardware.gpus:
        return batching.on_cpus(train, given, hardware)
    names = {label.name for image in images for label in image.labels}
    work = Workload([len(image.labels) for image in images], len(names), val_images=0)
    footprint = Footprint.of(work.spec(model), train, work.box_counts)
    memory = min(gpu.memory_bytes for gpu in hardware.gpus)
    return batching.on_gpus(train, given, memory, footprint)


def for_length(epochs: int, batch: int, work: Workload, hardware: Hardware) -> dict[str, Any]:
    """Return the settings that follow from the length of the run, by dotted name."""
    images = len(work.box_counts)
    is_long = epochs * (images // batch) >= _STEPS_WORTH_COMPILING
    return {
        "search.epochs": max(2, epochs // 2),
        "train.val_every": _val_every(epochs, work),
        "train.speed.compile": is_long and bool(hardware.gpus),
    }


def _val_every(epochs: int, work: Workload) -> int:
    """Return the epochs between validations, so that a run has at least four."""
    usual = math.ceil(work.val_images / len(work.box_counts) / _VALIDATION_FRACTION)
    return max(1, min(usual, epochs // 4))


def epochs_within(minutes: float, params: Params, pace: StepTimeModel) -> int:
    """Return the most epochs that fit in `minutes`, and at least one.

    A twentieth of the time is kept for the forecast's error.
    """

    def seconds(epochs: int) -> float:
        train = replace(params.train, epochs=epochs, val_every=_val_every(epochs, pace.work))
        return pace.seconds(replace(params, train=train))

    return max(1, bisect.bisect(range(1, 10**6), 0.95 * 60 * minutes, key=seconds))
