"""Trains a backbone as a classifier, and then briefly at twice the resolution, as YOLOv2 does."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from yoloforge.config.schema import PretrainParams, TrainParams
from yoloforge.data.shards import Split
from yoloforge.data.source.class_folders import class_folders_digest
from yoloforge.errors import ModelError
from yoloforge.models.families.registry import family_of
from yoloforge.models.network import as_input, backbone_of
from yoloforge.models.spec import ModelSpec
from yoloforge.models.weights import Weights
from yoloforge.training.classifier.crops import from_boxes, from_folders
from yoloforge.training.cpu_time import record_seconds
from yoloforge.training.devices import (
    announced_gpus,
    best_device,
    deterministic_where_possible,
    prepare,
)
from yoloforge.training.init_weights import StartingWeights
from yoloforge.training.key import data_key
from yoloforge.training.optim.optimisers import FlatModel, Muon
from yoloforge.training.optim.schedule import Schedule
from yoloforge.utils import console
from yoloforge.utils.files import digest, write_json

_HELD_OUT_SHARE = 10
_HIGH_RESOLUTION_LR = 0.25
_ZOOM = 0.3
_SHIFT = 0.15
_BRIGHTNESS = 0.3


class Classifier(nn.Module):
    """A detector's backbone, with global average pooling and one linear layer."""

    def __init__(self, spec: ModelSpec, classes: int) -> None:
        super().__init__()
        self.backbone = backbone_of(spec)
        self.output = nn.Linear(self.backbone.widths[-1], classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.output(self.backbone(images)[-1].mean((2, 3)))


@dataclass(frozen=True)
class Phase:
    """The epochs at one resolution, and what they reached."""

    resolution: int
    epochs: int
    accuracy: float | None
    """The top-1 accuracy on the pictures of a tenth of the images, which are held out."""


@dataclass(frozen=True, kw_only=True)
class ClassifierJob:
    """All that decides a backbone, and no more, so that other changes do not train it again."""

    spec: ModelSpec
    params: PretrainParams
    train: Split
    start: StartingWeights | None
    start_lr_factor: float
    weight_decay: float
    flip: float
    seed: int
    code: str
    cache: Path

    @cached_property
    def backbone_path(self) -> Path:
        source = self.params.source
        key = digest(
            class_folders_digest(Path(source)) if source else data_key(self.train),
            asdict(self.spec),
            asdict(replace(self.params, source=None)),
            self.start and (self.start.digest, self.start_lr_factor),
            (self.weight_decay, self.flip, self.seed, self.code),
        )
        return self.cache / "classifiers" / f"{key}.safetensors"

    @property
    def phases_path(self) -> Path:
        return self.backbone_path.with_suffix(".json")

    def complete(self) -> None:
        """Train the backbone, unless the cache has it."""
        if self.backbone_path.exists():
            return
        began = time.process_time()
        weights, phases = _train(self)
        record_seconds(self.backbone_path, self.params.epochs, time.process_time() - began)
        write_json(self.phases_path, [asdict(phase) for phase in phases])
        weights.save(self.backbone_path)


def _train(job: ClassifierJob) -> tuple[Weights, list[Phase]]:
    spec = job.spec
    params = job.params
    seed = job.seed
    start = job.start
    pictures = from_folders(Path(params.source)) if params.source else from_boxes(job.train, seed)
    announced_gpus()
    device = best_device()
    prepare(device, deterministic=True)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = Classifier(spec, pictures.class_count)
    loaded = Weights.load(start.path).tensors if start else {}
    model.load_state_dict(model.state_dict() | loaded)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    factors = dict.fromkeys(loaded, job.start_lr_factor)
    flat = FlatModel(model, family_of(spec).parameter_groups(model))
    optimiser = Muon(flat, TrainParams(weight_decay=job.weight_decay), factors)

    def backward(images: Tensor, classes: Tensor) -> None:
        optimiser.gradient.zero_()
        targets = F.one_hot(classes, pictures.class_count)  # deterministic on CUDA
        F.cross_entropy(model(images), targets.float()).backward()

    find_gradient = deterministic_where_possible(backward, console.warn)
    rng = np.random.default_rng(seed)
    phases = []
    is_held_out = rng.permutation(len(pictures.groups)) % _HELD_OUT_SHARE == _HELD_OUT_SHARE - 1
    is_held_out = is_held_out.repeat([len(group.classes) for group in pictures.groups])
    plan = [(params.resolution, params.epochs, params.lr)]
    if epochs := params.high_resolution_epochs:
        plan.append((2 * params.resolution, epochs, _HIGH_RESOLUTION_LR * params.lr))
    for side, epochs, lr in plan:
        with tempfile.TemporaryDirectory() as scratch:
            data = _Data(pictures.decode(side, Path(scratch)), pictures.classes, device)
            batches = list(_batches(np.flatnonzero(~is_held_out), params.batch, epochs, rng))
            schedule = Schedule(len(batches), lr)
            title = f"Pretraining at {side} px"
            schedule.set_norm_momentum(model.train())
            for step, rows in enumerate(console.track(batches, title, len(batches))):
                images, classes = data[rows]
                find_gradient(_augment(images, job.flip, rng), classes)
                if not optimiser.gradient.isfinite().all():
                    raise ModelError("pretraining diverged; lower pretrain.lr")
                optimiser.step(schedule.rates(step)[0], apply=torch.tensor(True, device=device))
            accuracy = _accuracy(model, data, np.flatnonzero(is_held_out), params.batch)
            phases.append(Phase(side, epochs, accuracy))
    return Weights.of_backbone(spec, model.backbone), phases


@dataclass(frozen=True)
class _Data:
    pixels: NDArray[np.uint8]
    classes: NDArray[np.int64]
    device: torch.device

    def __getitem__(self, rows: NDArray[np.intp]) -> tuple[Tensor, Tensor]:
        pixels, classes = (
            torch.from_numpy(a[rows]).to(self.device) for a in (self.pixels, self.classes)
        )
        return as_input(pixels), classes


def _batches(
    rows: NDArray[np.intp], batch: int, epochs: int, rng: np.random.Generator
) -> Iterator[NDArray[np.intp]]:
    """Yield whole batches of shuffled rows. Where there are too few pictures, they repeat."""
    for _ in range(epochs):
        yield from np.resize(rng.permutation(rows), (max(1, len(rows) // batch), batch))


def _augment(images: Tensor, flip: float, rng: np.random.Generator) -> Tensor:
    def around(middle: float, reach: float, *shape: int) -> Tensor:
        values = rng.uniform(middle - reach, middle + reach, (len(images), *shape))
        return torch.from_numpy(values).to(images)

    zoom = around(1, _ZOOM)
    affine = images.new_zeros(len(images), 2, 3)
    affine[:, 0, 0] = torch.where(around(0.5, 0.5) < flip, -zoom, zoom)
    affine[:, 1, 1] = zoom
    affine[:, :, 2] = around(0, 2 * _SHIFT, 2)
    grid = F.affine_grid(affine, list(images.shape), align_corners=False)
    moved = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    lit = (moved * around(1, _BRIGHTNESS, 1, 1, 1)).clamp(max=1)
    return lit.contiguous(memory_format=torch.channels_last)


@torch.no_grad()
def _accuracy(model: Classifier, data: _Data, rows: NDArray[np.intp], batch: int) -> float | None:
    right = 0
    for first in range(0, len(rows), batch):
        images, classes = data[rows[first : first + batch]]
        right += int((model.eval()(images).argmax(1) == classes).sum())
    return round(right / len(rows), 4) if len(rows) else None
