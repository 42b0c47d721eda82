"""Every random choice in training, as a function of seed, step and rank.

There is therefore no generator or loader state to save, and a resumed run makes the same choices.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from yoloforge.config.catalogue import input_sides, round_to_stride
from yoloforge.config.schema import ArchConfig, AugmentParams, TrainParams

TILES = 4
"""The number of images in a mosaic."""
_LAG = 4
"""A mosaic's images are those of its own step and of the steps this far apart after it."""
BATCHES_HELD = (TILES - 1) * _LAG + 2
"""The batches on the device: a step's own, up to the last that it borrows from, and one more."""
_SHUFFLE, _AUGMENT, _SIDES = range(3)  # separate random streams of one seed
_STEPS_AT_ONE_SIZE = 10


class AugmentDraw(NamedTuple):
    """The random augmentation parameters of one rank's batch.

    Lengths are fractions of the input's side.
    """

    images: Tensor
    """[batch, 4]: the mosaic's image indices: top left, top right, bottom left, bottom right."""
    buffer_rows: Tensor
    """[batch, 4]: where those images lie in the `DeviceImageBuffer`, counted over its batches."""
    mosaic: Tensor
    """[batch]: whether the sample is a mosaic, and not its first image alone."""
    zoom: Tensor
    """[batch]: the factor of the scale jitter."""
    centre_xy: Tensor
    """[batch, 2]: where the four images meet, or the centre of the lone one."""
    flip: Tensor
    """[batch]: whether the sample is flipped horizontally."""
    mix: Tensor
    """[batch]: mixup's weight on the previous sample, or 0 for no mixup."""
    colour: Tensor
    """[batch, 3, 3]: the HSV jitter, as a linear map of RGB."""

    def to(self, device: torch.device) -> "AugmentDraw":
        return AugmentDraw(*(tensor.to(device, non_blocking=True) for tensor in self))


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """The source of each step's images, input size and augmentation parameters.

    It draws the global batch, and hands each rank its own rows of it.
    """

    seed: int
    images: int
    batch: int
    epochs: int
    params: AugmentParams
    model: ArchConfig
    ranks: int = 1

    @classmethod
    def of(cls, train: TrainParams, model: ArchConfig, images: int, seed: int) -> "Sampler":
        return cls(
            seed=seed,
            images=images,
            batch=train.batch,
            epochs=train.epochs,
            params=train.augment,
            model=model,
            ranks=train.workers,
        )

    @property
    def steps_per_epoch(self) -> int:
        """The number of whole batches. The images left over differ in each epoch."""
        return max(1, self.images // self.batch)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def batch_per_rank(self) -> int:
        return self.batch // self.ranks

    def side(self, step: int) -> int:
        """Return the input size of a step, which is the same on all ranks.

        It combines multi-scale with progressive resizing, which ends when the mosaic closes.
        """
        rng = np.random.default_rng([self.seed, _SIDES, step // _STEPS_AT_ONE_SIZE])
        full = int(rng.choice(input_sides(self.model, self.params.multi_scale)))
        ramp_left = max(0, 1 - step / max(1, (1 - self.params.plain_ending) * self.steps))
        return round_to_stride(
            full * (1 - ramp_left * (1 - self.params.first_size)), self.model.name
        )

    def image_indices(self, step: int, rank: int) -> NDArray[np.int64]:
        """Return the indices of a rank's images in a step, from that epoch's shuffle.

        Steps after the last are defined too, since mosaics borrow from later steps.
        """
        epoch, position = divmod(step, self.steps_per_epoch)
        rows = position * self.batch + rank * self.batch_per_rank + np.arange(self.batch_per_rank)
        return _shuffle(self.seed, epoch, self.images)[rows % self.images]

    def draw(self, step: int, rank: int = 0) -> AugmentDraw:
        """Return the augmentation parameters of a rank's batch in a step."""
        rng = np.random.default_rng([self.seed, _AUGMENT, step])
        params = self.params
        batch = self.batch
        per_rank = self.batch_per_rank
        if step >= (1 - params.plain_ending) * self.steps:
            params = replace(params, mosaic=0, mixup=0, zoom=0)

        def uniform(middle: float, radius: float, *shape: int) -> NDArray[np.float64]:
            return rng.uniform(middle - radius, middle + radius, (batch, *shape))

        mosaic = rng.random(batch) < params.mosaic
        zoom = uniform(1, params.zoom)
        mosaic_offset_xy = uniform(0, 0.5, 2) * (zoom * mosaic)[:, None]
        mixed = (rng.random(batch) < params.mixup) & (per_rank > 1)
        centre_xy = uniform(0.5, params.shift, 2) + mosaic_offset_xy
        flip = rng.random(batch) < params.flip
        mix = rng.beta(8, 8, batch) * mixed
        colour = _colour_maps(
            uniform(0, params.hue), uniform(1, params.saturation), uniform(1, params.brightness)
        )

        rows = slice(rank * per_rank, (rank + 1) * per_rank)
        tile_steps = step + _LAG * np.arange(TILES)
        arrays = (
            np.stack([self.image_indices(tile_step, rank) for tile_step in tile_steps.tolist()], 1),
            tile_steps % BATCHES_HELD * per_rank + np.arange(per_rank)[:, None],
            *(values[rows] for values in (mosaic, zoom, centre_xy, flip, mix, colour)),
        )
        tensors = map(torch.from_numpy, arrays)
        return AugmentDraw(
            *(tensor.float() if tensor.is_floating_point() else tensor for tensor in tensors)
        )


@lru_cache(maxsize=BATCHES_HELD)
def _shuffle(seed: int, epoch: int, images: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, _SHUFFLE, epoch]).permutation(images)


def _colour_maps(
    hue_turns: NDArray[np.float64], saturation: NDArray[np.float64], brightness: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return HSV jitter as [batch, 3, 3] matrices, which turn and stretch RGB about grey."""
    grey = np.full((3, 3), 1 / 3)
    quarter_turn = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)
    angle = 2 * np.pi * hue_turns[:, None, None]
    chroma = np.cos(angle) * (np.eye(3) - grey) + np.sin(angle) * quarter_turn
    return brightness[:, None, None] * (grey + saturation[:, None, None] * chroma)
