"""Every random choice in training, as a function of seed, step and rank.

So there is no generator or loader state to save, and a resumed run makes the same choices.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from yoloforge.config import AugmentParams

TILES = 4
_ORDER, _CHOICES, _SIDES = range(3)  # separate streams of one seed
_STEPS_AT_ONE_SIZE = 10


class Draw(NamedTuple):
    """The choices for one rank's batch. Lengths are fractions of the input's side."""

    images: Tensor
    """[batch, 4]: top left, top right, bottom left and bottom right of the mosaic."""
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

    def to(self, device: torch.device) -> "Draw":
        return Draw(*(tensor.to(device, non_blocking=True) for tensor in self))


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """Draws the whole batch, over all ranks, and hands each rank its own rows of it."""

    seed: int
    images: int
    batch: int
    epochs: int
    params: AugmentParams
    sides: Sequence[int]
    ranks: int = 1

    @property
    def steps_per_epoch(self) -> int:
        """Whole batches only. The images left over differ in each epoch."""
        return max(1, self.images // self.batch)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def side(self, step: int) -> int:
        """The input's size, which all ranks share."""
        rng = np.random.default_rng([self.seed, _SIDES, step // _STEPS_AT_ONE_SIZE])
        return self.sides[int(rng.integers(len(self.sides)))]

    def draw(self, step: int, rank: int = 0) -> Draw:
        epoch, position = divmod(step, self.steps_per_epoch)
        rows = (position * self.batch + np.arange(self.batch)) % self.images
        rng = np.random.default_rng([self.seed, _CHOICES, step])
        params, batch, share = self.params, self.batch, self.batch // self.ranks
        if step >= (1 - params.plain_ending) * self.steps:
            params = replace(params, mosaic=0, mixup=0, zoom=0)

        def around(middle: float, reach: float, *shape: int) -> NDArray[np.float64]:
            return rng.uniform(middle - reach, middle + reach, (batch, *shape))

        mosaic, zoom = rng.random(batch) < params.mosaic, around(1, params.zoom)
        meeting_xy = around(0, 0.5, 2) * (zoom * mosaic)[:, None]
        mixed = (rng.random(batch) < params.mixup) & (share > 1)
        choices = (
            _orders(self.seed, epoch, self.images)[rows],
            mosaic,
            zoom,
            around(0.5, params.shift, 2) + meeting_xy,
            rng.random(batch) < params.flip,
            rng.beta(8, 8, batch) * mixed,
            _colour_maps(
                around(0, params.hue), around(1, params.saturation), around(1, params.brightness)
            ),
        )
        own = (torch.from_numpy(choice[rank * share : (rank + 1) * share]) for choice in choices)
        return Draw(*(tensor.float() if tensor.is_floating_point() else tensor for tensor in own))


@lru_cache(maxsize=1)
def _orders(seed: int, epoch: int, images: int) -> NDArray[np.int64]:
    """[image, 4]: a shuffle for each tile, so that every image is seen equally often."""
    rng = np.random.default_rng([seed, _ORDER, epoch])
    return np.stack([rng.permutation(images) for _ in range(TILES)], 1)


def _colour_maps(
    hue_turns: NDArray[np.float64], saturation: NDArray[np.float64], brightness: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Turns and stretches colours about the grey axis: HSV jitter as one matrix product."""
    grey = np.full((3, 3), 1 / 3)
    quarter_turn = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)
    angle = 2 * np.pi * hue_turns[:, None, None]
    chroma = np.cos(angle) * (np.eye(3) - grey) + np.sin(angle) * quarter_turn
    return brightness[:, None, None] * (grey + saturation[:, None, None] * chroma)
