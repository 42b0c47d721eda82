"""Settings that suit a dataset, weights and this machine, for `yoloforge init` to write down.

They follow from counts and from what the hardware is, never from a timing, so two projects made
alike on one machine are the same. Only a number of minutes to fill brings in the clock.
"""

import bisect
import math
import statistics
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import joblib
import torch

from yoloforge.config import ModelParams, Params, fitted
from yoloforge.data.records import Checked
from yoloforge.models.card import Card
from yoloforge.pretrained.agreement import fixed_settings
from yoloforge.training.devices import best_device, has_bfloat16
from yoloforge.training.forecast import Pace, Workload

BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"

_TYPICAL_BOX_PX = 32
"""The side that the median box should have in the input: four cells at stride 8."""
_FEWEST_EPOCHS, _MOST_EPOCHS = 12, 300
_LEAST_SHARE, _MOST_CPU_WORKERS = 4, 4
_VALIDATION_SHARE = 1 / 20
"""Of the images that pass through the network."""
_STEPS_WORTH_COMPILING = 100_000
"""Each of the rising sizes is compiled by itself, for minutes."""


@dataclass(frozen=True)
class _Scale:
    """A size of model, and the steps that it needs from scratch."""

    depth: float
    width: float
    least_side: int
    most_side: int
    steps: int


_ON_A_GPU = _Scale(depth=1.0, width=1.0, least_side=320, most_side=640, steps=6000)
_ON_CPUS = {  # by the least number of core-minutes that suit each
    0: _Scale(depth=0.5, width=0.25, least_side=256, most_side=288, steps=1500),
    10: _Scale(depth=0.5, width=0.25, least_side=320, most_side=416, steps=3000),
    60: _Scale(depth=1.0, width=0.5, least_side=320, most_side=512, steps=6000),
}
_USUAL_MINUTES = 10


def for_weights(source: Card) -> dict[str, Any]:
    """The architecture that they fix, which leaves the search only the resolution."""
    fixed = fixed_settings(source) | {"anchor_free": source.anchor_free}
    searched = {f"search.{name}": [fixed[name]] for name in ("depth", "width") if name in fixed}
    # A trained detector knows its objects at full size, and small inputs would only unteach it.
    full_size = {"train.augment.first_size": 1.0} if source.classes else {}
    return {f"model.{name}": value for name, value in fixed.items()} | searched | full_size


def for_demo(params: Params) -> dict[str, Any]:
    """The demo's sizes and budget are for its own model. Others get the nearest, unbudgeted."""
    model, sides = params.model, params.search.resolution
    if model.name == ModelParams.name and not (model.brings_weights or model.anchor_free):
        return {}
    return {
        "model.resolution": fitted(model.resolution, model.name),
        "search.resolution": sorted({fitted(side, model.name) for side in sides}),
        "search.max_gflops": None,
    }


def for_data(
    train: list[Checked], params: Params, given: Collection[str], minutes: float | None
) -> dict[str, Any]:
    """By dotted name. The settings named in `given` are the user's, and the rest follow."""
    model, device, cores = params.model, best_device(), joblib.cpu_count()
    core_minutes = cores * (minutes or _USUAL_MINUTES)
    on_cpus = _ON_CPUS[max(least for least in _ON_CPUS if least <= core_minutes)]
    scale = _ON_A_GPU if device.type == "cuda" else on_cpus
    picks_backbone = not {"model.name", "model.backbone", "model.weights"} & set(given)
    backbone = BACKBONE if picks_backbone else model.backbone
    if backbone or model.weights:  # which need fewer steps, each of them dearer
        scale = replace(scale, width=max(scale.width, 0.5), steps=scale.steps // 2)

    width = model.width if "model.width" in given else scale.width
    side = model.resolution if "model.resolution" in given else _side(train, scale)
    workers, batch = _workers_and_batch(params, given, device, cores)
    epochs = round(scale.steps / max(1, len(train) // batch))
    return {
        "model.backbone": backbone,
        "model.depth": scale.depth,
        "model.width": width,
        "model.resolution": (resolution := fitted(side, model.name)),
        "search.trials": 0,
        "search.width": [width / 2, width, min(width * 2, 8)],
        "search.resolution": sorted({fitted(resolution + s, model.name) for s in (-64, 0, 64)}),
        "search.max_gflops": None,
        "train.epochs": min(max(epochs, _FEWEST_EPOCHS), _MOST_EPOCHS),
        "train.batch": batch,
        "train.workers": workers,
        "train.speed.mixed_precision": has_bfloat16(device),
    }


def _side(train: list[Checked], scale: _Scale) -> float:
    box_side = statistics.median(
        math.sqrt((x2 - x1) * (y2 - y1)) / max(image.size)
        for image in train
        for x1, y1, x2, y2 in (label.box for label in image.labels if not label.crowd)
    )
    image_side = statistics.median(max(image.size) for image in train)
    return min(max(_TYPICAL_BOX_PX / box_side, scale.least_side), scale.most_side, image_side)


def _workers_and_batch(
    params: Params, given: Collection[str], device: torch.device, cores: int
) -> tuple[int, int]:
    """On CPUs, small layers gain more from a process for each core than from threads."""
    if device.type == "cuda":
        most, share = 1, 32 if torch.cuda.get_device_properties(device).total_memory > 20e9 else 16
    else:
        most, share = min(cores, _MOST_CPU_WORKERS), _LEAST_SHARE
    workers, batch = params.train.workers if "train.workers" in given else most, params.train.batch
    if "train.batch" not in given:
        batch = max(share * workers, 2 * _LEAST_SHARE)
    elif "train.workers" not in given:
        workers = max(
            n for n in range(1, most + 1) if n == 1 or (not batch % n and batch >= n * share)
        )
    return workers, batch


def for_length(epochs: int, batch: int, work: Workload) -> dict[str, Any]:
    """What follows from the length of the run. There are four validations at the least."""
    images = len(work.box_counts)
    val_every = min(math.ceil(work.val_images / images / _VALIDATION_SHARE), epochs // 4)
    is_long = epochs * (images // batch) >= _STEPS_WORTH_COMPILING
    return {
        "search.epochs": max(2, epochs // 2),
        "train.val_every": max(1, val_every),
        "train.speed.compile": is_long and torch.cuda.is_available(),
    }


def epochs_within(minutes: float, params: Params, pace: Pace) -> int:
    """One at the least. A twentieth of the time is kept for the forecast's error."""

    def seconds(epochs: int) -> float:
        val_every = for_length(epochs, params.train.batch, pace.work)["train.val_every"]
        train = replace(params.train, epochs=epochs, val_every=val_every)
        return pace.seconds(replace(params, train=train))

    return max(1, bisect.bisect(range(1, 10**6), 0.95 * 60 * minutes, key=seconds))
