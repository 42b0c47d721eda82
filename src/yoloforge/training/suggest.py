"""Settings that suit a dataset and this machine, for `yoloforge init` to write down."""

import math
import statistics
from typing import Any

import torch

from yoloforge.config import MAX_STRIDE
from yoloforge.data.audit import Checked

_TYPICAL_BOX_PX = 28
"""The side that the median box should have in the input: three or four cells at stride 8."""
_FEWEST_EPOCHS, _MOST_EPOCHS = 12, 300


def suggest(train: list[Checked], workers: int, batch: int | None) -> dict[str, Any]:
    """By dotted name. Where the user has chosen the batch, the epochs follow from it."""
    gpus = torch.cuda.device_count()
    width, batch_each, most_side, steps = (1.0, 32, 640, 6000) if gpus else (0.25, 8, 416, 2000)

    box_side = statistics.median(
        math.sqrt((x2 - x1) * (y2 - y1)) / max(image.size)
        for image in train
        for x1, y1, x2, y2 in (label.box for label in image.labels if not label.crowd)
    )
    image_side = statistics.median(max(image.size) for image in train)
    side = min(max(_TYPICAL_BOX_PX / box_side, 256), most_side, image_side)
    resolution = max(2, round(side / MAX_STRIDE)) * MAX_STRIDE

    batch = batch or batch_each * workers
    epochs = round(steps / max(1, len(train) // batch))
    return {
        "model.width": width,
        "model.resolution": resolution,
        "search.trials": 0,
        "search.width": [width / 2, width, width * 2],
        "search.resolution": sorted({max(64, resolution + step) for step in (-64, 0, 64)}),
        "search.max_gflops": None,
        "train.batch": batch,
        "train.epochs": min(max(epochs, _FEWEST_EPOCHS), _MOST_EPOCHS),
    }
