"""The workers, batch and gradient accumulation that `init` picks for a model and the hardware."""

import math
from collections.abc import Collection

from yoloforge.config.schema import TrainParams
from yoloforge.errors import ParamsError
from yoloforge.training.devices import Hardware
from yoloforge.training.memory import Footprint

_MIN_BATCH = 8
_MAX_CPU_WORKERS = 4
_CPU_MICRO_BATCH = 4
_GPU_MICRO_BATCHES = (32, 16, 8, 4, 2)
"""The numbers of images in one forward pass to try on a GPU, best first."""
_LARGE_GPU_BYTES = 20e9
"""The least memory of a GPU that is given 32 images at a time.

A smaller one is kept busy by 16 images, and more steps then learn more in the same time.
"""


def on_cpus(train: TrainParams, given: Collection[str], hardware: Hardware) -> dict[str, int]:
    """Return the batch settings for training on CPUs, keeping those named in `given`.

    Small layers gain more from a process for each core than from threads.
    """
    max_workers = min(hardware.cores, _MAX_CPU_WORKERS)
    passes = train.accumulate
    workers = train.workers if "train.workers" in given else max_workers
    if "train.batch" not in given:
        batch = divisible_batch(_MIN_BATCH, workers * passes, _CPU_MICRO_BATCH)
        return _settings(workers, batch, passes)
    if "train.workers" not in given:
        divisors = (n for n in range(2, max_workers + 1) if not train.batch % (n * passes))
        workers = max(
            (n for n in divisors if train.batch >= n * passes * _CPU_MICRO_BATCH), default=1
        )
    return _settings(workers, train.batch, passes)


def on_gpus(
    train: TrainParams, given: Collection[str], memory_bytes: int, footprint: Footprint
) -> dict[str, int]:
    """Return the batch settings for training on GPUs, keeping those named in `given`.

    It takes the largest micro-batch that fits, and accumulates several if that is too small.
    """
    workers = train.workers if "train.workers" in given else 1
    if "train.batch" in given:
        per_worker = train.batch // workers
        pass_counts = range(1, max(2, per_worker // 2 + 1))
        options = [
            (per_worker // passes, passes) for passes in pass_counts if not per_worker % passes
        ]
    else:
        sizes = _GPU_MICRO_BATCHES[1:] if memory_bytes < _LARGE_GPU_BYTES else _GPU_MICRO_BATCHES
        options = [(images, math.ceil(_MIN_BATCH / (images * workers))) for images in sizes]
    if "train.accumulate" in given:
        if "train.batch" in given:
            return _settings(workers, train.batch, train.accumulate)
        options = [(images, train.accumulate) for images, _ in options]
    for images, passes in options:
        if footprint.min_gpu_bytes(images, passes) <= memory_bytes:
            batch = workers * passes * images
            return _settings(workers, batch, passes)
    fewest_images = options[-1][0]
    other_batch = "give an even train.batch for each worker, or " if fewest_images > 2 else ""
    raise ParamsError(
        f"this model does not fit a GPU of {memory_bytes / 1e9:.0f} GB, even {fewest_images} "
        f"images at a time; {other_batch}lower model.resolution or model.width"
    )


def divisible_batch(least: int, parts: int, least_each: int) -> int:
    """Return the smallest batch from `least` up that has `parts` parts of `least_each` or more."""
    return parts * max(least_each, math.ceil(least / parts))


def _settings(workers: int, batch: int, passes: int) -> dict[str, int]:
    accumulated = {"train.accumulate": passes} if passes > 1 else {}
    return {"train.batch": batch, "train.workers": workers, **accumulated}
