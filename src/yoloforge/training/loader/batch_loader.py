"""The few batches of images that the training device holds, and the feed that renews them.

Each step takes in one new batch, in place of the oldest. So memory does not depend on the size of
the dataset, and each image is read once in an epoch, though it serves in four mosaics.
"""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count

import torch
from torch import Tensor

from yoloforge.structures.window import FILL
from yoloforge.training.loader.cached_dataset import CachedDataset, Labels
from yoloforge.training.loader.sampler import BATCHES_HELD, AugmentDraw, Sampler

_READERS = 4
PADDING_PIXELS = 16
"""One would do, but that the batches after them must start on a 16-byte boundary."""


class DeviceImageBuffer:
    def __init__(self, labels: Labels, side: int, batch: int, device: torch.device) -> None:
        self.side, self.device = side, device
        self.labels = Labels(*(tensor.to(device) for tensor in labels))
        self.most_boxes = int(labels.counts.max())
        size = PADDING_PIXELS + BATCHES_HELD * batch * side * side
        self.pixels = torch.full((size, 3), FILL, dtype=torch.uint8, device=device)
        """[pixel, 3]: the padding, and then those of `batches`."""
        self.batches = self.pixels[PADDING_PIXELS:].view(BATCHES_HELD, batch, side, side, 3)


class BatchLoader:
    """Keeps a pool one batch ahead of the step, with more being read in the background."""

    def __init__(self, split: CachedDataset, sampler: Sampler, rank: int, device: torch.device):
        self._split, self._sampler, self._rank = split, sampler, rank
        self.pool = DeviceImageBuffer(split.labels, split.side, sampler.share, device)
        self._copying = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.waited_s = 0.0
        """For images to be read, in all."""

    def draws(self, first_step: int) -> Iterator[AugmentDraw]:
        """The choices of each step from this one on. The pool holds the images of the latest."""
        batches = self._read_ahead(first_step)
        for _ in range(BATCHES_HELD - 1):
            self._put(*next(batches))
        for step in count(first_step):
            self._put(*next(batches))
            yield self._sampler.draw(step, self._rank).to(self.pool.device)

    def _read_ahead(self, first_step: int) -> Iterator[tuple[int, Tensor]]:
        reads: deque[Future[Tensor]] = deque()
        with ThreadPoolExecutor(_READERS) as readers:
            for step in count(first_step):
                while len(reads) < _READERS:
                    indices = self._sampler.own_images(step + len(reads), self._rank).tolist()
                    pinned = self._copying is not None
                    reads.append(readers.submit(self._split.read, indices, pinned=pinned))
                began = time.perf_counter()
                pixels = reads.popleft().result()
                self.waited_s += time.perf_counter() - began
                yield step, pixels

    def _put(self, step: int, pixels: Tensor) -> None:
        place = self.pool.batches[step % BATCHES_HELD]
        if self._copying is None:
            place.copy_(pixels)
            return
        # The coming step reads the last copy, and runs beside this one. The step before it still
        # reads this place. Waiting on the host also keeps it from running far ahead of the GPU.
        self._copying.synchronize()
        self._copying.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._copying):
            place.copy_(pixels, non_blocking=True)
