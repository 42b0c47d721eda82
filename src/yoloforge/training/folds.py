"""Cross-validation over train, since a model has memorised the labels that it learnt from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from yoloforge.errors import ModelError, ParamsError
from yoloforge.inference.split_results import batched_results_in
from yoloforge.training.devices import best_device
from yoloforge.training.job import Job


def jobs(job: Job, count: int) -> list[Job]:
    """Return a job for each fold: this job, without that fold's images."""
    images = job.split("train").images
    if len(images) < 2 * count:
        raise ParamsError(f"inspect.folds: {count} is too many for {len(images)} training images")
    shuffled = sorted(range(len(images)), key=lambda index: images[index]["sha256"])
    return [
        replace(
            job, left_out=tuple(sorted(shuffled[fold::count])), scored_epochs=(job.params.epochs,)
        )
        for fold in range(count)
    ]


def detections(trained: Sequence[Job], failures: Mapping[str, str]) -> list[dict[str, Any]]:
    """Return each model's COCO results in the images that it did not learn from."""
    if failures:
        raise ModelError(f"inspect.folds: a fold failed: {next(iter(failures.values()))}")
    return [
        result
        for job in trained
        for result in batched_results_in(
            job.best_network().fused().to(best_device()), job.split("train"), job.left_out
        )
    ]
