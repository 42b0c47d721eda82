"""The data loader, and the buffer of a few batches that it keeps on the training device.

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
"""The number of padding-coloured pixels that start the buffer.

One would do, but the batches after them must start on a 16-byte boundary.
"""


class DeviceImageBuffer:
    """A ring buffer of `BATCHES_HELD` batches of images on the device, and all the labels."""

    def __init__(self, labels: Labels, side: int, batch: int, device: torch.device) -> None:
        self.side = side
        self.device = device
        self.labels = Labels(*(tensor.to(device) for tensor in labels))
        self.max_boxes_per_image = int(labels.counts.max())
        size = PADDING_PIXELS + BATCHES_HELD * batch * side * side
        self.pixels = torch.full((size, 3), FILL, dtype=torch.uint8, device=device)
        """[pixel, 3]: the padding pixels, followed by the pixels of `batches`."""
        self.batches = self.pixels[PADDING_PIXELS:].view(BATCHES_HELD, batch, side, side, 3)


class BatchLoader:
    """The data loader, which keeps its buffer one batch ahead and prefetches more in threads."""

    def __init__(self, dataset: CachedDataset, sampler: Sampler, rank: int, device: torch.device):
        self._dataset = dataset
        self._sampler = sampler
        self._rank = rank
        self.buffer = DeviceImageBuffer(
            dataset.labels, dataset.side, sampler.batch_per_rank, device
        )
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.waited_s = 0.0
        """The total time spent waiting for images to be read."""

    def draws(self, first_step: int) -> Iterator[AugmentDraw]:
        """Yield the augmentation parameters of each step from `first_step` on, without end.

        The buffer holds the images of the draw that was yielded last.
        """
        batches = self._prefetch(first_step)
        for _ in range(BATCHES_HELD - 1):
            self._put(*next(batches))
        for step in count(first_step):
            self._put(*next(batches))
            yield self._sampler.draw(step, self._rank).to(self.buffer.device)

    def _prefetch(self, first_step: int) -> Iterator[tuple[int, Tensor]]:
        """Yield each step's number and pixels, while threads read those of the next steps."""
        reads: deque[Future[Tensor]] = deque()
        with ThreadPoolExecutor(_READERS) as readers:
            for step in count(first_step):
                while len(reads) < _READERS:
                    indices = self._sampler.image_indices(step + len(reads), self._rank).tolist()
                    pinned = self._copy_stream is not None
                    reads.append(readers.submit(self._dataset.read, indices, pinned=pinned))
                began = time.perf_counter()
                pixels = reads.popleft().result()
                self.waited_s += time.perf_counter() - began
                yield step, pixels

    def _put(self, step: int, pixels: Tensor) -> None:
        """Copy a step's pixels over the oldest batch of the buffer."""
        target = self.buffer.batches[step % BATCHES_HELD]
        if self._copy_stream is None:
            target.copy_(pixels)
            return
        # The next step runs beside this copy and needs the previous one, so the host waits for
        # that, which also keeps it from running far ahead of the GPU. The previous step may still
        # be reading `target`, so the copy waits for that step.
        self._copy_stream.synchronize()
        self._copy_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._copy_stream):
            target.copy_(pixels, non_blocking=True)
