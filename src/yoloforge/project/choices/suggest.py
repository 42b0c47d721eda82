"""Settings that suit a dataset, weights and the hardware, for `yoloforge init` to write down.

They follow from counts and from what the hardware is, never from a timing, so two projects made
alike on one machine are the same. Only a number of minutes to fill brings in the clock.
"""

import bisect
import math
import statistics
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

from yoloforge.config.catalogue import round_to_stride
from yoloforge.config.schema import ALL_NORMS, ArchConfig, ModelParams, Params, TrainParams
from yoloforge.data.records import CheckedImage
from yoloforge.models.convert.compatibility import fixed_settings
from yoloforge.models.spec import ModelSpec
from yoloforge.project.choices import batching
from yoloforge.project.choices.forecast import StepTimeModel, Workload
from yoloforge.training.devices import Hardware
from yoloforge.training.memory import Footprint

BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"
"""The timm backbone that a new project gets where a COCO start is ruled out, or not to be had."""

_CORE_MINUTES_FOR_TINY = 240
_GPU_MINUTES_FOR_M = 60
_MAX_EPOCHS = 300
_VALIDATION_FRACTION = 1 / 20
"""The fraction of all the images that pass through the network that should be val's."""
_STEPS_WORTH_COMPILING = 100_000
"""The shortest run that repays `torch.compile`, which takes minutes for each input size."""


@dataclass(frozen=True, kw_only=True)
class _ModelSize:
    """A size of model, and the training that it needs."""

    depth: float = 1
    width: float = 1
    min_side: int
    max_side: int
    steps: int
    min_epochs: int = 12
    box_px: int = 32
    """The side that the median box should have in the input."""


# From scratch. Sizes for CPUs are keyed by the fewest core-minutes that suit each.
_ON_A_GPU = _ModelSize(min_side=320, max_side=640, steps=6000)
_ON_CPUS = {
    0: _ModelSize(depth=0.5, width=0.25, min_side=256, max_side=288, steps=1500),
    10: _ModelSize(depth=0.5, width=0.25, min_side=320, max_side=416, steps=3000),
    60: _ModelSize(depth=1.0, width=0.5, min_side=320, max_side=512, steps=6000),
}
# A trained YOLOX needs few steps, and so gains more from pixels than from epochs.
_yolox_size = partial(_ModelSize, min_epochs=6, box_px=40)
_YOLOX_ON_A_GPU = _yolox_size(min_side=640, max_side=640, steps=3000)
_YOLOX_ON_CPUS = {
    0: _yolox_size(min_side=288, max_side=352, steps=600),
    4: _yolox_size(min_side=352, max_side=416, steps=600),
    15: _yolox_size(min_side=448, max_side=640, steps=900),
}
DEFAULT_MINUTES = 10


def coco_start(hardware: Hardware, minutes: float) -> str:
    """Return the COCO start that the hardware can fine-tune well in that time."""
    if hardware.gpus:
        return "yolox-m" if minutes >= _GPU_MINUTES_FOR_M else "yolox-s"
    return "yolox-tiny" if hardware.cores * minutes >= _CORE_MINUTES_FOR_TINY else "yolox-nano"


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
    minutes: float,
    hardware: Hardware,
) -> dict[str, Any]:
    """Return the model, batch and epochs that suit the train split, by dotted name.

    The settings named in `given` are the user's, and the others are chosen around them.
    """
    model = params.model
    picks_backbone = not {"model.name", "model.backbone", "model.weights"} & set(given)
    backbone = BACKBONE if picks_backbone else model.backbone
    size = _size_for(replace(model, backbone=backbone), minutes, hardware)
    recipe = fine_tuning(model, hardware) if _is_trained_yolox(model) else {}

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
        "train.epochs": min(max(epochs, size.min_epochs), _MAX_EPOCHS),
        **batch,
        "train.speed.mixed_precision": is_mixed,
        **recipe,
    }


def _is_trained_yolox(model: ModelParams) -> bool:
    return bool(model.weights) and model.head == "yolox" and not model.backbone


def _size_for(model: ModelParams, minutes: float, hardware: Hardware) -> _ModelSize:
    """Return the size that suits the model's start, the hardware and the time."""
    is_yolox = _is_trained_yolox(model)
    on_a_gpu, on_cpus = (_YOLOX_ON_A_GPU, _YOLOX_ON_CPUS) if is_yolox else (_ON_A_GPU, _ON_CPUS)
    affordable = max(least for least in on_cpus if least <= hardware.cores * minutes)
    size = on_a_gpu if hardware.gpus else on_cpus[affordable]
    return _when_pretrained(size) if model.brings_weights and not is_yolox else size


def fine_tuning(model: ArchConfig, hardware: Hardware) -> dict[str, Any]:
    """Return the settings with which a trained YOLOX learns new data, by dotted name.

    On a CPU, nano's early layers take a quarter of the time, and a worker has too few images for
    batch norm. Freezing both was better at equal time. No other size has been tried so.
    """
    recipe: dict[str, Any] = {
        "train.pretrained_lr_factor": 0.125,
        "train.augment.zoom": 0.5,
        "train.augment.plain_ending": 0.15,
    }
    if model.name == "yolox-nano" and not hardware.gpus:
        early_layers = ["backbone.stem", "backbone.stages.0", "backbone.stages.1"]
        recipe["train.freeze"] = [*early_layers, ALL_NORMS]
        recipe["train.speed.mixed_precision"] = False  # bfloat16 moves its logits by 0.2 to 0.4
    return recipe


def usual_params(hardware: Hardware) -> Params:
    """Return the model and recipe that `init` picks for ordinary photos, without their weights."""
    name = coco_start(hardware, DEFAULT_MINUTES)
    model = ModelParams(name=name, weights=name)
    model = replace(model, resolution=_size_for(model, DEFAULT_MINUTES, hardware).min_side)
    recipe = fine_tuning(model, hardware)
    return Params(model=model, train=TrainParams(freeze=tuple(recipe.get("train.freeze", ()))))


def _input_side(train: list[CheckedImage], size: _ModelSize) -> float:
    """Return the input side at which the median box is large enough, within the size's limits."""
    box_side = statistics.median(
        math.sqrt((x2 - x1) * (y2 - y1)) / max(image.size)
        for image in train
        for x1, y1, x2, y2 in (label.box for label in image.labels if not label.crowd)
    )
    image_side = statistics.median(max(image.size) for image in train)
    return min(max(size.box_px / box_side, size.min_side), size.max_side, image_side)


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
    """Return the epochs between validations: at most a quarter of the run, or else three."""
    usual = math.ceil(work.val_images / len(work.box_counts) / _VALIDATION_FRACTION)
    return max(1, min(usual, max(3, epochs // 4)))


def epochs_within(minutes: float, params: Params, pace: StepTimeModel) -> int:
    """Return the most epochs that fit in `minutes`, and at least one.

    A twentieth of the time is kept for the forecast's error.
    """

    def seconds(epochs: int) -> float:
        train = replace(params.train, epochs=epochs, val_every=_val_every(epochs, pace.work))
        return pace.seconds(replace(params, train=train))

    return max(1, bisect.bisect(range(1, 10**6), 0.95 * 60 * minutes, key=seconds))
