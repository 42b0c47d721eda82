"""Settings that suit a dataset, weights and this machine, for `yoloforge init` to write down."""

import math
import statistics
from collections.abc import Collection
from typing import Any

import torch

from yoloforge.config import ModelParams, Params, fitted
from yoloforge.data.audit import Checked
from yoloforge.models.card import Card
from yoloforge.pretrained.agreement import fixed_settings

BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"

_TYPICAL_BOX_PX = 28
"""The side that the median box should have in the input: three or four cells at stride 8."""
_FEWEST_EPOCHS, _MOST_EPOCHS = 12, 300


def for_weights(source: Card) -> dict[str, Any]:
    """The architecture that they fix, which leaves the search only the resolution."""
    fixed = fixed_settings(source) | {"anchor_free": source.anchor_free}
    searched = {f"search.{name}": [fixed[name]] for name in ("depth", "width") if name in fixed}
    return {f"model.{name}": value for name, value in fixed.items()} | searched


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


def for_data(train: list[Checked], params: Params, given: Collection[str]) -> dict[str, Any]:
    """By dotted name. The settings named in `given` are the user's, and the rest follow."""
    model, on_gpu = params.model, torch.cuda.is_available()
    picks_backbone = not {"model.name", "model.backbone", "model.weights"} & set(given)
    backbone = BACKBONE if picks_backbone else model.backbone
    width, batch_each, most_side, steps = (1.0, 32, 640, 6000) if on_gpu else (0.25, 8, 416, 2000)
    if backbone or model.weights:  # which need fewer steps, each of them dearer
        width, steps = max(width, 0.5), steps // 2

    box_side = statistics.median(
        math.sqrt((x2 - x1) * (y2 - y1)) / max(image.size)
        for image in train
        for x1, y1, x2, y2 in (label.box for label in image.labels if not label.crowd)
    )
    image_side = statistics.median(max(image.size) for image in train)
    side = min(max(_TYPICAL_BOX_PX / box_side, 256), most_side, image_side)

    width = model.width if "model.width" in given else width
    resolution = model.resolution if "model.resolution" in given else fitted(side, model.name)
    batch = params.train.batch if "train.batch" in given else batch_each * params.train.workers
    epochs = round(steps / max(1, len(train) // batch))
    return {
        "model.backbone": backbone,
        "model.aux": model.aux,
        "model.width": width,
        "model.resolution": resolution,
        "search.trials": 0,
        "search.width": [width / 2, width, min(width * 2, 8)],
        "search.resolution": sorted({fitted(resolution + s, model.name) for s in (-64, 0, 64)}),
        "search.max_gflops": None,
        "train.batch": batch,
        "train.epochs": min(max(epochs, _FEWEST_EPOCHS), _MOST_EPOCHS),
    }
