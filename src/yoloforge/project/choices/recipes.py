"""The papers' recipes, as settings for `yoloforge init --paper`.

docs/training.md says where they depart from the releases.
"""

from typing import Any

from yoloforge.config.catalogue import coarsest_stride, input_sides
from yoloforge.config.loading import flatten
from yoloforge.config.schema import ArchConfig


def published(model: ArchConfig, batch: int) -> dict[str, Any]:
    """By dotted name. The rate and decay hold for this batch alone."""
    train = _yolov2(model, batch) if model.name == "yolov2" else _yolov7(model, batch)
    train["augment"] |= {"flip": 0.5, "first_size": 1.0, "plain_ending": 0.0}
    return dict(flatten({"optimiser": "sgd", **train}, "train."))


def _yolov7(model: ArchConfig, batch: int) -> dict[str, Any]:
    is_tiny, has_four_levels = model.name == "yolov7-tiny", coarsest_stride(model.name) > 32
    return {
        "epochs": 300,
        # The release sums the gradients of 64 images, where a step here takes its batch's mean.
        "lr": round(0.01 * batch, 8),
        "weight_decay": 0.0005 / 64,
        "momentum": 0.937,
        "schedule": "yolov7",
        "final_lr_factor": 0.01 if is_tiny else 0.2 if has_four_levels else 0.1,
        "augment": {
            "mosaic": 1.0,
            "mixup": 0.05 if is_tiny else 0.15,
            "zoom": 0.5 if is_tiny else 0.9,
            "shift": 0.1 if is_tiny else 0.2,
            "hue": 0.015,
            "saturation": 0.7,
            "brightness": 0.4,
        },
        "loss": {
            "assigner": "simota-shared",
            "per_level": True,
            "box": 0.05,
            "objectness": 1.0 if is_tiny else 0.7,
            "classes": 0.5 if is_tiny else 0.3,
        },
    }


def _yolov2(model: ArchConfig, batch: int) -> dict[str, Any]:
    return {
        "epochs": 160,
        "lr": round(0.001 * batch / 64, 8),
        "weight_decay": 0.0005,
        "momentum": 0.9,
        "schedule": "yolov2",
        "final_lr_factor": 0.01,
        "augment": {
            "mosaic": 0.0,
            "mixup": 0.0,
            "zoom": 0.3,
            "shift": 0.15,
            "hue": 0.1,
            "saturation": 0.5,
            "brightness": 0.5,
            "multi_scale": 0.25 if len(input_sides(model, 0.25)) > 1 else 0.0,
        },
    }
