"""Times two one-core workers against one, and measures what docs/scaling.md estimates from.

    python benchmarks/workers.py

Both train on the same batches of the demo, on Ray Train, in turns. Start-up is left out.
"""

import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from yoloforge.config.catalogue import PUBLISHED, rescaled
from yoloforge.config.schema import ArchConfig, AugmentParams, DataParams, TrainParams
from yoloforge.data.audit.auditor import audit
from yoloforge.data.shard_writer import write_dataset
from yoloforge.integrations.ray.executors import Executor
from yoloforge.integrations.ray.resources import WorkerResources
from yoloforge.integrations.ray.runtime import local_ray
from yoloforge.integrations.ray.workers import run_on_workers
from yoloforge.models.network import Network
from yoloforge.models.spec import ModelSpec
from yoloforge.training import devices
from yoloforge.training.job import Job
from yoloforge.training.loader.batch_loader import BatchLoader
from yoloforge.training.step import Step
from yoloforge.utils import console

DEMOS = ArchConfig(width=0.25, resolution=160)
LARGER = ArchConfig(width=0.5, resolution=320)
CASES = [(DEMOS, 16, 50), (DEMOS, 64, 12), (LARGER, 16, 12), (LARGER, 64, 8)]
"""The model, batch size and number of steps of each case."""
TURNS = 3
WARM_UP_STEPS = 3
CPU = torch.device("cpu")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        write_dataset(audit(DataParams(source="data/demo.yaml")), scratch / "dataset")
        with local_ray(gpus=0):
            turns = console.track(range(TURNS), "Turn", TURNS)
            by_turn = [[speeds(workers, scratch) for workers in (1, 2)] for _ in turns]
        one, two = np.array(by_turn).swapaxes(0, 1)
        medians = np.median([one, two, two / one], axis=1).T.tolist()
        rows = [(str(m), batch, *row) for (m, batch, _), row in zip(CASES, medians, strict=True)]
        console.table(["yolov7-tiny", "batch", "one worker, images/s", "two", "ratio"], rows)
        rows = [(n, *costs(job_of(ArchConfig(name=n), scratch))) for n in ("yolov7-tiny", "yolov7")]
    header = "s/image", "GFLOPs/image", "s/step", "GFLOPs/step", "operators", "gradient, MB"
    console.table(["at 640 px, on one core", *header], rows)


def job_of(model: ArchConfig, scratch: Path) -> Job:
    anchors = rescaled(PUBLISHED[model.name].anchors, 640, model.resolution)
    spec = ModelSpec.of(model, tuple(map(str, range(80 if model.width == 1 else 8))), anchors)
    params = TrainParams(batch=16, epochs=100, augment=AugmentParams(first_size=1))
    return Job(
        dataset=scratch / "dataset", cache=scratch, spec=spec, params=params, seed=0, code=""
    )


def speeds(workers: int, scratch: Path) -> list[float]:
    """Return the images a second of each case.

    A case is one epoch. Its last step also saves a checkpoint, and is not timed.
    """
    works = []
    for model, batch, steps in CASES:
        job = job_of(model, scratch)
        params = replace(job.params, batch=batch, workers=workers)
        unused = range(batch * steps, 800)
        job = replace(job, params=params, left_out=tuple(unused), scored_epochs=(params.epochs,))
        shutil.rmtree(job.checkpoints.folder, ignore_errors=True)  # an earlier turn's
        works.append(Executor().prepare(job, until_epoch=1))

    def timed(device: torch.device) -> Iterator[float]:
        for work, (_, batch, _) in zip(works, CASES, strict=True):
            if done := list(work(device))[WARM_UP_STEPS - 1 : -1]:
                yield batch * (len(done) - 1) / (done[-1].elapsed_s - done[0].elapsed_s)

    return list(run_on_workers(timed, workers, WorkerResources(1, 0), Executor()))


class OperatorCounter(TorchDispatchMode):
    """Counts the operators that a GPU would have to launch."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


def costs(job: Job) -> tuple[float, float, float, float, int, float]:
    """Return what each image adds to a step and what a step costs besides, from two batch sizes."""
    torch.set_num_threads(1)
    devices.prepare(CPU, deterministic=True)
    seconds = []
    gflops = []
    for batch in (1, 3):
        sized = replace(job, params=replace(job.params, batch=batch))
        loader = BatchLoader(sized.cached_dataset("train"), sized.sampler, 0, CPU)
        step = Step(Network(sized.spec), loader.buffer, sized.params, sized.schedule)
        arguments = next(loader.draws(0)), sized.schedule.rates(0), 640
        with FlopCounterMode(display=False) as flops, OperatorCounter() as operators:
            step(*arguments)
        times = []
        for _ in range(3):
            began = time.perf_counter()
            step(*arguments)
            times.append(time.perf_counter() - began)
        seconds.append(min(times))
        gflops.append(flops.get_total_flops() / 1e9)
    each = [(three - one) / 2 for one, three in (seconds, gflops)]
    besides = seconds[0] - each[0], gflops[0] - each[1]
    return *each, *besides, operators.count, step.state()["weights"].nbytes / 1e6


if __name__ == "__main__":
    main()
