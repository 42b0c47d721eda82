"""Every random choice in training, as a function of seed, step and rank.

So there is no generator or loader state to save, and a resumed run makes the same choices.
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
_LAG = 4
"""A mosaic's images are those of its own step and of the steps this far apart after it."""
BATCHES_HELD = (TILES - 1) * _LAG + 2
"""On the device: from a step's own to the last that it borrows from, and the next to come."""
_ORDER, _CHOICES, _SIDES = range(3)  # separate streams of one seed
_STEPS_AT_ONE_SIZE = 10


class AugmentDraw(NamedTuple):
    """The choices for one rank's batch. Lengths are fractions of the input's side."""

    images: Tensor
    """[batch, 4]: top left, top right, bottom left and bottom right of the mosaic."""
    places: Tensor
    """[batch, 4]: where in the pool those images lie."""
    mosaic: Tensor
    """[batch]: where false, the sample is its first image alone."""
    zoom: Tensor
    """[batch]"""
    centre_xy: Tensor
    """[batch, 2]: where the four images meet, or the centre of the lone one."""
    flip: Tensor
    """[batch]"""
    mix: Tensor
    """[batch]: the share of the previous sample that is blended in, 0 without mixup."""
    colour: Tensor
    """[batch, 3, 3]: a linear map of RGB."""

    def to(self, device: torch.device) -> "AugmentDraw":
        return AugmentDraw(*(tensor.to(device, non_blocking=True) for tensor in self))


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """Draws the whole batch, over all ranks, and hands each rank its own rows of it."""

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
        """Whole batches only. The images left over differ in each epoch."""
        return max(1, self.images // self.batch)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def share(self) -> int:
        return self.batch // self.ranks

    def side(self, step: int) -> int:
        """The input's size, which all ranks share. It is at its full by the plain ending."""
        rng = np.random.default_rng([self.seed, _SIDES, step // _STEPS_AT_ONE_SIZE])
        full = int(rng.choice(input_sides(self.model, self.params.multi_scale)))
        to_go = max(0, 1 - step / max(1, (1 - self.params.plain_ending) * self.steps))
        return round_to_stride(full * (1 - to_go * (1 - self.params.first_size)), self.model.name)

    def own_images(self, step: int, rank: int) -> NDArray[np.int64]:
        """The step's place in its epoch's shuffle. Those after the last step are defined too."""
        epoch, position = divmod(step, self.steps_per_epoch)
        rows = position * self.batch + rank * self.share + np.arange(self.share)
        return _order(self.seed, epoch, self.images)[rows % self.images]

    def draw(self, step: int, rank: int = 0) -> AugmentDraw:
        rng = np.random.default_rng([self.seed, _CHOICES, step])
        params, batch, share = self.params, self.batch, self.share
        if step >= (1 - params.plain_ending) * self.steps:
            params = replace(params, mosaic=0, mixup=0, zoom=0)

        def around(middle: float, reach: float, *shape: int) -> NDArray[np.float64]:
            return rng.uniform(middle - reach, middle + reach, (batch, *shape))

        mosaic, zoom = rng.random(batch) < params.mosaic, around(1, params.zoom)
        meeting_xy = around(0, 0.5, 2) * (zoom * mosaic)[:, None]
        mixed = (rng.random(batch) < params.mixup) & (share > 1)
        choices = (
            mosaic,
            zoom,
            around(0.5, params.shift, 2) + meeting_xy,
            rng.random(batch) < params.flip,
            rng.beta(8, 8, batch) * mixed,
            _colour_maps(
                around(0, params.hue), around(1, params.saturation), around(1, params.brightness)
            ),
        )
        lenders = step + _LAG * np.arange(TILES)
        arrays = (
            np.stack([self.own_images(lender, rank) for lender in lenders.tolist()], 1),
            lenders % BATCHES_HELD * share + np.arange(share)[:, None],
            *(choice[rank * share : (rank + 1) * share] for choice in choices),
        )
        tensors = map(torch.from_numpy, arrays)
        return AugmentDraw(
            *(tensor.float() if tensor.is_floating_point() else tensor for tensor in tensors)
        )


@lru_cache(maxsize=BATCHES_HELD)
def _order(seed: int, epoch: int, images: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(images)


def _colour_maps(
    hue_turns: NDArray[np.float64], saturation: NDArray[np.float64], brightness: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Turns and stretches colours about the grey axis: HSV jitter as one matrix product."""
    grey = np.full((3, 3), 1 / 3)
    quarter_turn = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)
    angle = 2 * np.pi * hue_turns[:, None, None]
    chroma = np.cos(angle) * (np.eye(3) - grey) + np.sin(angle) * quarter_turn
    return brightness[:, None, None] * (grey + saturation[:, None, None] * chroma)
