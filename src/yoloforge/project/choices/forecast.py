"""How long training will take on this machine, from timing a few real steps on made-up images."""

import statistics
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from yoloforge.config.catalogue import round_to_stride
from yoloforge.config.schema import ArchConfig, Params, TrainParams
from yoloforge.errors import ParamsError
from yoloforge.models.architectures import PUBLISHED, rescaled
from yoloforge.models.network import Network
from yoloforge.models.spec import ModelSpec
from yoloforge.training import devices
from yoloforge.training.cuda_graphs import WARM_UP_STEPS, graphed_where_possible
from yoloforge.training.loader.batch_loader import DeviceImageBuffer
from yoloforge.training.loader.cached_dataset import Labels
from yoloforge.training.loader.sampler import Sampler
from yoloforge.training.optim.schedule import Schedule
from yoloforge.training.step import Step
from yoloforge.utils import console

if TYPE_CHECKING:
    from yoloforge.data.audit.auditor import Audit

_START_UP_S, _PREPARING_S = 33, 0.007
"""For DVC, Ray and the stages before training; and for auditing and decoding each image."""
_TOGETHER = 1.2
"""Workers wait for each other, and share the memory's bandwidth."""
_VALIDATION = {"cpu": 0.6, "cuda": 3.0}
"""What an image costs to validate, beside one that is trained on. A GPU's is a guess: it validates
without graphs or bfloat16."""
_TIMED_STEPS, _ENOUGH_S = 7, 1.5


@dataclass(frozen=True)
class Workload:
    """What the time depends on, of a dataset."""

    box_counts: list[int]
    """Of each training image."""
    classes: int
    val_images: int

    @classmethod
    def of(cls, dataset: "Audit") -> "Workload":
        counts = [len(image.labels) for image in dataset.splits["train"]]
        return cls(counts, len(dataset.classes), len(dataset.splits["val"]))

    def spec(self, model: ArchConfig) -> ModelSpec:
        """A card for `model` with the workload's classes and the family's stock anchors."""
        family = PUBLISHED[model.name]
        anchors = rescaled(family.anchors, family.resolution, model.resolution)
        return ModelSpec.of(model, ("",) * self.classes, anchors)

    def sampler(self, params: Params) -> Sampler:
        return Sampler.of(params.train, params.model, len(self.box_counts), params.seed)


@dataclass(frozen=True)
class Pace:
    """A step takes `fixed_s`, and `per_pixel_s` for each pixel of the input."""

    fixed_s: float
    per_pixel_s: float
    work: Workload
    per_size_s: float = 0
    """What the first steps at each input size take beyond the usual."""
    device_type: str = "cpu"

    @classmethod
    def measure(cls, params: Params, work: Workload, cores: float) -> "Pace":
        """Times one worker, which has so many cores, at two sizes.

        A model too slow to time at its own size is timed at smaller ones.
        """
        model, device, threads = params.model, devices.best_device(), torch.get_num_threads()
        workers, spec = params.train.workers, work.spec(model)
        share = params.train.batch // workers
        has_graphs = params.train.speed.cuda_graphs and workers == 1
        speed = replace(params.train.speed, compile=False, cuda_graphs=has_graphs)
        alone = replace(params.train, batch=max(2, share), workers=1, freeze=(), speed=speed)
        torch.set_num_threads(max(1, int(cores)))
        try:
            timer = _Timer(spec, alone, work.box_counts, device)
            small = round_to_stride(min(128, model.resolution / 2), model.name)
            at_small = timer.seconds(small)
            reach = small * (_ENOUGH_S / at_small) ** 0.5 if device.type == "cpu" else np.inf
            large = max(round_to_stride(min(model.resolution, reach), model.name), small + 64)
            at_large = timer.seconds(large)
        except torch.OutOfMemoryError:
            raise ParamsError(
                f"train.batch: {share} images at {model.resolution} px do not fit in the GPU's "
                "free memory; lower it, or raise train.accumulate"
            ) from None
        finally:
            torch.set_num_threads(threads)
        slope = max(0, at_large - at_small) / (large**2 - small**2)
        factor = _TOGETHER * max(1, 1 / cores) if workers > 1 else 1
        fixed_s = factor * max(0, at_large - slope * large**2)
        return cls(fixed_s, factor * slope, work, timer.warming_up_s, device.type)

    def seconds(self, params: Params) -> float:
        """Of `dvc repro train`, without any search, pretraining, download or compiling."""
        train, images, sampler = params.train, len(self.work.box_counts), self.work.sampler(params)
        sides = np.array([sampler.side(int(s)) for s in np.linspace(0, sampler.steps - 1, 100)])
        stepping = sampler.steps * (self.fixed_s + self.per_pixel_s * np.mean(sides**2))
        val_batches = -(-train.epochs // train.val_every) * self.work.val_images / train.batch
        stepping += len(set(sides)) * self.per_size_s
        batch_s = _VALIDATION[self.device_type] * self.per_pixel_s * params.model.resolution**2
        validating = val_batches * batch_s
        preparing = _START_UP_S + _PREPARING_S * (images + self.work.val_images)
        return float(preparing + stepping + validating)


class _Timer:
    def __init__(
        self, spec: ModelSpec, params: TrainParams, box_counts: list[int], device: torch.device
    ) -> None:
        devices.prepare(device, deterministic=params.speed.deterministic)
        labels = Labels.made_up(box_counts, len(spec.classes), spec.resolution)
        pool, schedule = (
            DeviceImageBuffer(labels, spec.resolution, params.batch, device),
            Schedule(100, 1e-4),
        )
        pool.batches[0].random_()
        pool.batches[1:] = pool.batches[0]
        self._step = Step(Network(spec), pool, params, schedule)
        self._take = graphed_where_possible(self._step, params, device, console.warn)
        self._draw = Sampler.of(params, spec, len(box_counts), seed=0).draw(0).to(device)
        self._rates = schedule.rates(50).to(device)
        self._untimed = WARM_UP_STEPS + 1 if device.type == "cuda" else 1
        self.warming_up_s = 0.0
        """At the size that was timed last."""

    def seconds(self, side: int) -> float:
        times: list[float] = []
        while len(timed := times[self._untimed :]) < _TIMED_STEPS and sum(timed) < _ENOUGH_S:
            began = time.perf_counter()
            self._take(self._draw, self._rates, side)
            self._step.counters.tolist()  # which waits for a GPU
            times.append(time.perf_counter() - began)
        usual_s = statistics.median(timed)
        self.warming_up_s = max(0, sum(times[: self._untimed]) - self._untimed * usual_s)
        return usual_s
