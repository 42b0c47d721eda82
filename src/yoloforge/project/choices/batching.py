"""The workers, batch and passes that suit a model and the hardware, for `yoloforge init`."""

import math
from collections.abc import Collection

from yoloforge.config.schema import TrainParams
from yoloforge.errors import ParamsError
from yoloforge.training.devices import Hardware
from yoloforge.training.memory import Footprint

_LEAST_BATCH = 8
_CPU_PASS, _MOST_CPU_WORKERS = 4, 4
_GPU_PASSES = (32, 16, 8, 4, 2)
_LARGE_GPU_BYTES = 20e9
"""A smaller one is kept busy by 16 images, and more steps then learn more in the same time."""


def on_cpus(train: TrainParams, given: Collection[str], hardware: Hardware) -> dict[str, int]:
    """Small layers gain more from a process for each core than from threads."""
    most, passes = min(hardware.cores, _MOST_CPU_WORKERS), train.accumulate
    workers = train.workers if "train.workers" in given else most
    if "train.batch" not in given:
        return _settings(workers, whole_batch(_LEAST_BATCH, workers * passes, _CPU_PASS), passes)
    if "train.workers" not in given:
        even = (n for n in range(2, most + 1) if not train.batch % (n * passes))
        workers = max((n for n in even if train.batch >= n * passes * _CPU_PASS), default=1)
    return _settings(workers, train.batch, passes)


def on_gpus(
    train: TrainParams, given: Collection[str], memory_bytes: int, footprint: Footprint
) -> dict[str, int]:
    """The largest pass that fits. Where that makes too small a batch, several are accumulated."""
    workers = train.workers if "train.workers" in given else 1
    if "train.batch" in given:
        share = train.batch // workers
        options = [(share // n, n) for n in range(1, max(2, share // 2 + 1)) if not share % n]
    else:
        sizes = _GPU_PASSES[memory_bytes < _LARGE_GPU_BYTES :]
        options = [(images, math.ceil(_LEAST_BATCH / (images * workers))) for images in sizes]
    if "train.accumulate" in given:
        if "train.batch" in given:
            return _settings(workers, train.batch, train.accumulate)
        options = [(images, train.accumulate) for images, _ in options]
    for images, passes in options:
        if footprint.least_card(images, passes) <= memory_bytes:
            batch = workers * passes * images
            return _settings(workers, batch, passes)
    other_batch = "give an even train.batch for each worker, or " * (options[-1][0] > 2)
    raise ParamsError(
        f"this model does not fit a GPU of {memory_bytes / 1e9:.0f} GB, even {options[-1][0]} "
        f"images at a time; {other_batch}lower model.resolution or model.width"
    )


def whole_batch(least: int, parts: int, least_each: int) -> int:
    """The least batch that divides into so many parts, each of at least so many images."""
    return parts * max(least_each, math.ceil(least / parts))


def _settings(workers: int, batch: int, passes: int) -> dict[str, int]:
    accumulated = {"train.accumulate": passes} if passes > 1 else {}
    return {"train.batch": batch, "train.workers": workers, **accumulated}
