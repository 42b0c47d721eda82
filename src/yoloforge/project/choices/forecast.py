"""How long training will take on this machine, from timing a few real steps on made-up images."""

import math
import statistics
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from yoloforge.config.catalogue import PUBLISHED, rescaled, round_to_stride
from yoloforge.config.schema import ArchConfig, Params, TrainParams
from yoloforge.errors import ParamsError
from yoloforge.models.network import Network
from yoloforge.models.spec import ModelSpec
from yoloforge.training import devices
from yoloforge.training.cuda_graphs import WARM_UP_STEPS, graphed_where_possible
from yoloforge.training.init_weights import as_if_pretrained
from yoloforge.training.loader.batch_loader import DeviceImageBuffer
from yoloforge.training.loader.cached_dataset import Labels
from yoloforge.training.loader.sampler import Sampler
from yoloforge.training.optim.schedule import Schedule
from yoloforge.training.step import Step
from yoloforge.utils import console

if TYPE_CHECKING:
    from yoloforge.data.audit.auditor import Audit

_OVERHEAD_S = 33
"""The time that a `dvc repro` takes for DVC, Ray, MLflow, the export and the report."""
_SCORING_PASSES = 4
"""How often `export` and `evaluate` detect in a number of images like val's."""
_PREPARE_IMAGE_S = 0.007
"""The time to audit and decode one image."""
_PARALLEL_SLOWDOWN = 1.1
"""The slowdown with several workers, which wait for each other and share memory bandwidth."""
_VALIDATION_COST = {"cpu": 0.6, "cuda": 3.0}
"""The time to validate an image, as a multiple of the time to train on one.

A GPU's is a guess: it validates without graphs or bfloat16.
"""
_TIMED_STEPS = 7
_ENOUGH_S = 1.5
"""The time after which the steps at one size have been timed enough."""


@dataclass(frozen=True)
class Workload:
    """The facts about a dataset that the time and memory of training depend on."""

    box_counts: list[int]
    """The number of boxes in each training image."""
    classes: int
    val_images: int

    @classmethod
    def of(cls, dataset: "Audit") -> "Workload":
        counts = [len(image.labels) for image in dataset.splits["train"]]
        return cls(counts, len(dataset.classes), len(dataset.splits["val"]))

    def spec(self, model: ArchConfig) -> ModelSpec:
        """Return a spec for `model` with the workload's classes and the family's stock anchors."""
        family = PUBLISHED[model.name]
        anchors = rescaled(family.anchors, family.resolution, model.resolution)
        return ModelSpec.of(model, ("",) * self.classes, anchors)

    def sampler(self, params: Params) -> Sampler:
        return Sampler.of(params.train, params.model, len(self.box_counts), params.seed)


@dataclass(frozen=True)
class StepTimeModel:
    """A measured model of the step's time, from which a whole run's is forecast.

    A step takes `fixed_s`, and `per_pixel_s` for each pixel of the input.
    """

    fixed_s: float
    per_pixel_s: float
    work: Workload
    per_size_s: float = 0
    """The extra time of the warm-up steps at each input size."""
    device_type: str = "cpu"

    @classmethod
    def measure(cls, params: Params, work: Workload, cores: float) -> "StepTimeModel":
        """Time the step of one worker that has `cores` cores, at two input sizes.

        A model too slow to time at its own size is timed at smaller ones.
        """
        model = params.model
        workers = params.train.workers
        device = devices.best_device()
        per_worker = params.train.batch // workers
        has_graphs = params.train.speed.cuda_graphs and workers == 1
        speed = replace(params.train.speed, compile=False, cuda_graphs=has_graphs)
        one_worker = replace(params.train, batch=max(2, per_worker), workers=1, speed=speed)
        threads = torch.get_num_threads()
        torch.set_num_threads(max(1, int(cores)))
        try:
            timer = _StepTimer(work.spec(model), one_worker, work.box_counts, device)
            small = round_to_stride(min(128, model.resolution / 2), model.name)
            small_s = timer.seconds(small)
            limit = small * (_ENOUGH_S / small_s) ** 0.5 if device.type == "cpu" else np.inf
            large = max(round_to_stride(min(model.resolution, limit), model.name), small + 64)
            large_s = timer.seconds(large)
        except torch.OutOfMemoryError:
            raise ParamsError(
                f"train.batch: {per_worker} images at {model.resolution} px do not fit in the "
                "GPU's free memory; lower it, or raise train.accumulate"
            ) from None
        finally:
            torch.set_num_threads(threads)
        slope = max(0, large_s - small_s) / (large**2 - small**2)
        factor = _PARALLEL_SLOWDOWN * max(1, 1 / cores) if workers > 1 else 1
        fixed_s = factor * max(0, large_s - slope * large**2)
        return cls(fixed_s, factor * slope, work, timer.warm_up_s, device.type)

    def seconds(self, params: Params) -> float:
        """Forecast `dvc repro`, without any search, folds, pretraining, download or compiling."""
        train = params.train
        images = len(self.work.box_counts)
        sampler = self.work.sampler(params)
        sides = np.array([sampler.side(int(s)) for s in np.linspace(0, sampler.steps - 1, 100)])
        stepping = sampler.steps * (self.fixed_s + self.per_pixel_s * np.mean(sides**2))
        stepping += len(set(sides)) * self.per_size_s
        validations = math.ceil(train.epochs / train.val_every) + _SCORING_PASSES
        val_batches = validations * self.work.val_images / train.batch
        batch_s = _VALIDATION_COST[self.device_type] * self.per_pixel_s * params.model.resolution**2
        validating = val_batches * batch_s
        preparing = _OVERHEAD_S + _PREPARE_IMAGE_S * (images + self.work.val_images)
        return float(preparing + stepping + validating)


class _StepTimer:
    """A real training step on random images, which can be timed at any input size."""

    def __init__(
        self, spec: ModelSpec, params: TrainParams, box_counts: list[int], device: torch.device
    ) -> None:
        devices.prepare(device, deterministic=params.speed.deterministic)
        labels = Labels.random(box_counts, len(spec.classes), spec.resolution)
        buffer = DeviceImageBuffer(labels, spec.resolution, params.batch, device)
        schedule = Schedule(100, 1e-4)
        buffer.batches[0].random_()
        buffer.batches[1:] = buffer.batches[0]
        network = Network(spec)
        self._step = Step(network, buffer, params, schedule, as_if_pretrained(network))
        self._run_step = graphed_where_possible(self._step, params, device, console.warn)
        self._draw = Sampler.of(params, spec, len(box_counts), seed=0).draw(0).to(device)
        self._schedule_values = schedule.rates(50).to(device)
        self._warm_up_steps = WARM_UP_STEPS + 1 if device.type == "cuda" else 1
        self.warm_up_s = 0.0
        """The extra time of the warm-up steps, at the size that was timed last."""

    def seconds(self, side: int) -> float:
        """Return the median time of a step at this input size, after the warm-up."""
        times: list[float] = []
        while len(timed := times[self._warm_up_steps :]) < _TIMED_STEPS and sum(timed) < _ENOUGH_S:
            began = time.perf_counter()
            self._run_step(self._draw, self._schedule_values, side)
            self._step.counters.tolist()  # reading a value waits for the GPU to finish
            times.append(time.perf_counter() - began)
        median_s = statistics.median(timed)
        self.warm_up_s = max(0, sum(times[: self._warm_up_steps]) - self._warm_up_steps * median_s)
        return median_s
