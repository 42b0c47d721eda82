"""Streaming from the disk, beside the same training with every image in memory. Linux only.

The dataset's training images are repeated up to each size. A streamed run starts with none of
them in the page cache, and ends within an epoch, so every image does come from the disk.
"""

import argparse
import hashlib
import multiprocessing
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from yoloforge.config.catalogue import PUBLISHED, rescaled
from yoloforge.config.schema import ArchConfig, AugmentParams, DataParams, TrainParams
from yoloforge.data.audit.auditor import audit
from yoloforge.data.shard_writer import write_dataset
from yoloforge.models.spec import ModelSpec
from yoloforge.training.devices import best_device
from yoloforge.training.job import Job
from yoloforge.training.loader.cached_dataset import CachedDataset
from yoloforge.training.loader.sampler import BATCHES_HELD
from yoloforge.training.loop import train
from yoloforge.training.step import Step
from yoloforge.utils import console
from yoloforge.utils.files import read_json, write_json
from yoloforge.utils.processes import run_program

SIZES = (2_000, 20_000)
STEPS = 200
BATCH = 8
MODEL = ArchConfig(width=0.25, resolution=256)


class Run(NamedTuple):
    images_per_second: float
    waiting: float
    peak_mb: int
    weights: str


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--scratch", help="a folder on the disk to measure, with 5 GB free")
    arguments = parser.parse_args()
    rows = []
    checked = audit(DataParams(source=str(arguments.dataset)))
    anchors = rescaled(PUBLISHED[MODEL.name].anchors, 640, MODEL.resolution)
    spec = ModelSpec.of(MODEL, tuple(checked.classes), anchors)
    params = TrainParams(batch=BATCH, augment=AugmentParams(first_size=1, plain_ending=0))
    for size in SIZES:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
            dataset = Path(scratch, "dataset")
            cache = Path(scratch, "cache")
            write_dataset(checked, dataset)
            repeat(dataset / "train.json", size)
            job = Job(dataset=dataset, cache=cache, spec=spec, params=params, seed=0, code="")
            in_new_process(job.decode_images)
            disk = in_new_process(from_disk, job)
            memory = in_new_process(from_memory, job)
        rows.append(
            (
                size,
                f"{BATCHES_HELD * BATCH / size:.1%}",
                f"{disk.images_per_second:.1f}",
                f"{disk.images_per_second / memory.images_per_second:.1%}",
                f"{disk.waiting:.2%}",
                f"{disk.peak_mb:,} / {memory.peak_mb:,}",
                "equal" if disk.weights == memory.weights else "DIFFER",
            )
        )
    header = "images", "held", "images/s", "of memory", "waiting", "peak MB", "weights"
    console.table(header, rows)
    console.say("Peak memory is that of the streamed run, and then that of the one in memory.")


def repeat(labels: Path, size: int) -> None:
    """Rewrite a split's COCO file with its images repeated up to this number."""
    coco = read_json(labels)
    by_image = defaultdict(list)
    for entry in coco["annotations"]:
        by_image[entry["image_id"]].append(entry)
    repeats = list(zip(range(size), cycle(coco["images"]), strict=False))
    coco["images"] = [image | {"id": number} for number, image in repeats]
    boxes = [entry | {"image_id": n} for n, image in repeats for entry in by_image[image["id"]]]
    coco["annotations"] = [entry | {"id": number} for number, entry in enumerate(boxes, 1)]
    write_json(labels, coco, indent=None)


def in_new_process(function: Callable, *arguments: object) -> Run:
    """Call a function in a new process, which has a peak memory of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def from_disk(job: Job) -> Run:
    with job.cached_dataset("train").path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return timed(job)


def from_memory(job: Job) -> Run:
    split = job.cached_dataset("train")
    pixels = torch.from_numpy(np.fromfile(split.path, np.uint8)).view(-1, *[split.side] * 2, 3)
    read = CachedDataset.read

    def look_up(self: CachedDataset, indices: Sequence[int], pinned: bool = False) -> torch.Tensor:
        batch = pixels[list(indices)] if self.path == split.path else read(self, indices)
        return batch.pin_memory() if pinned else batch

    with mock.patch.object(CachedDataset, "read", look_up):
        return timed(job)


def timed(job: Job) -> Run:
    with mock.patch.object(Step, "__init__", autospec=True, side_effect=Step.__init__) as made:
        steps = zip(range(STEPS), train(job, best_device()), strict=False)
        *_, (_, last) = console.track(steps, "Training", STEPS)
    weights = made.call_args.args[0].state()["ema_weights"].cpu().numpy().tobytes()
    (peak_kb,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    speed = STEPS * BATCH / last.elapsed_s
    waiting = last.waited_s / last.elapsed_s
    return Run(speed, waiting, int(peak_kb) // 1000, hashlib.sha256(weights).hexdigest())


if __name__ == "__main__":
    run_program(main)
