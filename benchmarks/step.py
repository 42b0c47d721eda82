"""The whole step's speed, beside a bare forward and backward pass of the same network.

The whole step is reading, augmentation, assignment, loss, optimiser and EMA. The bare pass is on a
constant batch, with the same precision and frozen parts,
and on a GPU it is a graph too. This needs no Ray or DVC.
"""

import argparse
import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from yoloforge.config.schema import ArchConfig, AugmentParams, SpeedParams, TrainParams
from yoloforge.data.shards import Split
from yoloforge.models.network import Network
from yoloforge.models.spec import ModelSpec
from yoloforge.project.choices import suggest
from yoloforge.project.choices.forecast import Workload
from yoloforge.training import devices
from yoloforge.training.cuda_graphs import WARM_UP_STEPS, graphed_where_possible
from yoloforge.training.init_weights import as_if_pretrained, freeze
from yoloforge.training.loader.batch_loader import BatchLoader
from yoloforge.training.loader.cached_dataset import CachedDataset, Labels
from yoloforge.training.loader.sampler import Sampler
from yoloforge.training.optim.schedule import Schedule
from yoloforge.training.step import Step, in_bfloat16
from yoloforge.utils import console

DEVICE = devices.best_device()
ON_GPU = DEVICE.type == "cuda"
IS_LARGE = ON_GPU and torch.cuda.get_device_properties(DEVICE).total_memory > 20e9
IMAGES = 256
ROUNDS = 7
ROUND_S = 0.3
USUAL = suggest.usual_params(devices.Hardware.here())
MODELS = [(USUAL.model, replace(USUAL.train, batch=32 if IS_LARGE else 16 if ON_GPU else 8))]
"""The models to time, each with its batch and frozen parts. The first is what `init` chooses."""
MODELS += (
    [(ArchConfig(), TrainParams(batch=32)), (ArchConfig(name="yolov7"), TrainParams(batch=16))]
    if ON_GPU
    else [(ArchConfig(width=0.5, resolution=320), TrainParams(batch=16))]
)


class Timing(NamedTuple):
    """The speed of one variant of the step."""

    speed: float
    """The whole step's images a second."""
    bare_speed: float
    """The bare pass's images a second."""
    share: float
    """The whole step's speed as a fraction of the bare pass's."""
    waiting_share: float
    """The fraction of the time that went to waiting for data."""
    start_up_s: float


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=80, help="COCO's, by default")
    parser.add_argument("--compile", action="store_true", help="also time it, which takes minutes")
    arguments = parser.parse_args()

    speeds = variants()
    if ON_GPU:
        speeds["not deterministic"] = replace(speeds["default"], deterministic=False)
    if arguments.compile:
        speeds["compiled"] = replace(speeds["default"], compile=True)
    for model, train in MODELS:
        timings(model, train, speeds, arguments.classes)


def variants() -> dict[str, SpeedParams]:
    """Return the speed settings to compare. The "plain" step has neither graphs nor bfloat16."""
    usual = SpeedParams(mixed_precision=devices.has_bfloat16(DEVICE))
    speeds = {"default": usual, "plain": SpeedParams(cuda_graphs=False)}
    if ON_GPU and usual.mixed_precision:
        speeds["no graphs"] = replace(usual, cuda_graphs=False)
        speeds["float32"] = replace(usual, mixed_precision=False)
    return speeds


def timings(
    model: ArchConfig, train: TrainParams, speeds: dict[str, SpeedParams], classes: int = 80
) -> dict[str, Timing]:
    """Time a model under each of `speeds`, print the table, and return the timings."""
    spec = Workload([], classes, 0).spec(model)
    results = {}
    for name, speed in console.track(speeds.items(), f"Timing {model.name}", len(speeds)):
        params = replace(train, speed=speed, augment=AugmentParams(first_size=1))
        with tempfile.TemporaryDirectory() as scratch:
            results[name] = measure(spec, params, Path(scratch))
        gc.collect()  # frees this network's GPU memory before the next is built
    console.say(f"{model.name} at {model}, batch {train.batch}, {classes} classes:")
    header = "step", "images/s", "bare", "share", "waiting", "first steps, s"
    console.table(header, [(name, *timing) for name, timing in results.items()])
    return results


def measure(spec: ModelSpec, params: TrainParams, scratch: Path) -> Timing:
    """Time the whole step and the bare pass in turns, so that the machine's drift affects both."""
    devices.prepare(DEVICE, deterministic=params.speed.deterministic)
    side = spec.resolution
    rng = np.random.default_rng(0)
    box_counts = rng.geometric(1 / 7.3, IMAGES).tolist()  # COCO's mean
    path = scratch / "pixels"
    path.write_bytes(rng.bytes(IMAGES * side * side * 3))
    labels = Labels.random(box_counts, len(spec.classes), side)
    split = CachedDataset(Split(scratch, "train"), side, labels, path)
    sampler = Sampler.of(replace(params, epochs=1000), spec, IMAGES, seed=0)
    loader = BatchLoader(split, sampler, 0, DEVICE)
    schedule = Schedule(sampler.steps, params.lr / 100)  # frozen random layers would diverge
    network = Network(spec)
    plain = Step(network, loader.buffer, params, schedule, as_if_pretrained(network))
    step = graphed_where_possible(plain, params, DEVICE, refuse)
    draws = loader.draws(0)
    indices = count()

    def whole() -> None:
        step(next(draws), schedule.rates(next(indices)).to(DEVICE, non_blocking=True), side)

    start_up_s = seconds(whole, WARM_UP_STEPS + 1)
    bare = bare_pass(spec, params, sampler)
    seconds(bare, WARM_UP_STEPS + 1)
    steps = max(2, round(ROUND_S * 2 / seconds(whole, 2)))
    loader.waited_s = 0
    rounds = [[seconds(run, steps) for run in (whole, bare)] for _ in range(ROUNDS)]
    times = list(zip(*rounds, strict=True))
    speeds = [params.batch * steps / statistics.median(each) for each in times]
    share = statistics.median(bare_s / whole_s for whole_s, bare_s in rounds)
    figures = *speeds, share, loader.waited_s / sum(times[0]), start_up_s
    return Timing(*(round(figure, 3) for figure in figures))


def bare_pass(spec: ModelSpec, params: TrainParams, sampler: Sampler) -> Callable[[], None]:
    """Return a function that runs only the network, forward and backward, on a constant batch."""
    network = Network(spec)
    freeze(network, params.freeze, as_if_pretrained(network))
    network.to(DEVICE, memory_format=torch.channels_last)
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    forward = in_bfloat16(network, DEVICE) if params.speed.mixed_precision else network
    images = torch.rand(params.batch, spec.resolution, spec.resolution, 3, device=DEVICE)

    def forward_backward(*_: object) -> None:
        logits = forward(images.permute(0, 3, 1, 2)).lead
        torch.autograd.grad(logits.mean(), trained)

    always_a_graph = replace(params, speed=SpeedParams())
    run = graphed_where_possible(forward_backward, always_a_graph, DEVICE, refuse)
    unused = sampler.draw(0).to(DEVICE), torch.zeros(3, device=DEVICE), spec.resolution
    return lambda: run(*unused)


def refuse(went_without: str) -> None:
    raise RuntimeError(f"this would not time what it says, as {went_without}")


def seconds(run: Callable[[], None], times: int) -> float:
    began = time.perf_counter()
    for _ in range(times):
        run()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - began


if __name__ == "__main__":
    main()
