"""A split decoded and resized once, in the cache, and read from there a batch at a time."""

import os
import shutil
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import PIL
import torch
from filelock import FileLock
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from yoloforge.data import images, shards
from yoloforge.data.shards import Split
from yoloforge.errors import DatasetError
from yoloforge.structures import window
from yoloforge.structures.window import Window
from yoloforge.utils import console
from yoloforge.utils.code_hash import source_hash
from yoloforge.utils.files import atomic_write, digest, write_bytes

_IMAGES_AT_ONCE = 64


class Labels(NamedTuple):
    """The ground truth of a whole split, as flat tensors in the cached squares' pixels.

    All boxes lie in one list. Image i has `counts[i]` of them, starting at `starts[i]`.
    """

    input_boxes: Tensor
    """[image, 4]: the part of the square that is image, and not padding."""
    starts: Tensor
    counts: Tensor
    boxes: Tensor
    classes: Tensor
    crowd: Tensor

    @classmethod
    def of(cls, split: Split, side: int) -> "Labels":
        """Return the labels of `split`, for its images letterboxed to squares of `side`."""
        letterboxes = [Window.square(split.size(index), side) for index in range(len(split))]
        boxes = [np.empty((0, 4), np.float32)] + [
            letterbox.to_input(np.array([label.box for label in labels], np.float32).reshape(-1, 4))
            for letterbox, labels in zip(letterboxes, split.labels, strict=True)
        ]
        labels = [label for labels in split.labels for label in labels]
        index_of = {name: index for index, name in enumerate(split.class_ids)}
        counts = torch.tensor([len(labels) for labels in split.labels])
        input_boxes = [letterbox.input_box for letterbox in letterboxes]
        return cls(
            input_boxes=torch.tensor(input_boxes, dtype=torch.float32),
            starts=counts.cumsum(0) - counts,
            counts=counts,
            boxes=torch.from_numpy(np.concatenate(boxes)),
            classes=torch.tensor([index_of[label.name] for label in labels]),
            crowd=torch.tensor([label.crowd for label in labels]),
        )

    @classmethod
    def random(cls, box_counts: list[int], classes: int, side: int) -> "Labels":
        """Return random labels with these numbers of boxes in each image, for timing a step."""
        counts = torch.tensor(box_counts)
        boxes = sum(box_counts)
        rng = torch.Generator().manual_seed(0)
        corners = 0.7 * side * torch.rand(boxes, 2, generator=rng)
        sizes_wh = side * (0.02 + 0.28 * torch.rand(boxes, 2, generator=rng))
        return cls(
            input_boxes=torch.tensor([0.0, 0, side, side]).repeat(len(counts), 1),
            starts=counts.cumsum(0) - counts,
            counts=counts,
            boxes=torch.cat([corners, corners + sizes_wh], 1),
            classes=torch.randint(classes, [boxes], generator=rng),
            crowd=torch.zeros(boxes, dtype=torch.bool),
        )


@dataclass(frozen=True)
class CachedDataset:
    """A split's labels, and its images letterboxed to squares of `side` in one cache file."""

    split: Split
    side: int
    labels: Labels
    path: Path
    """The file of the squares' RGB bytes, end to end. Editing a label does not change it."""
    rows: Sequence[int] | None = None
    """Each image's position in the file, if this is a subset of the split."""

    @classmethod
    def of(cls, split: Split, side: int, cache: Path) -> "CachedDataset":
        """Return the dataset for `split`, and cache its labels. `fill_cache` decodes the images.

        Once the labels are in the cache, the split's COCO file is not parsed.
        """
        files = images.__file__, window.__file__, shards.__file__, __file__
        code = [source_hash(Path(str(file))) for file in files]
        recipe = side, PIL.__version__, cv2.__version__, code
        index = cache / "decoded" / f"{digest(split.digest, recipe)}.safetensors"
        if not index.exists():
            pixels = digest([entry["sha256"] for entry in split.images], recipe)
            names = {"pixels": f"{split.name}-{side}-{pixels}.rgb"}
            write_bytes(index, save(Labels.of(split, side)._asdict(), names))
        with safe_open(index, "pt") as file:
            path = index.with_name(file.metadata()["pixels"])
        return cls(split, side, Labels(**load_file(index)), path)

    def fill_cache(self) -> None:
        """Decode the images into the cache, unless they are there.

        Older files of this split and size are deleted. A run that has one open keeps reading it.
        """
        kind = f"{self.split.name}-{self.side}"
        with FileLock(self.path.with_name(f"{kind}.lock")):
            if not self.path.exists():
                for outdated in self.path.parent.glob(f"*{kind}-*.rgb"):
                    outdated.unlink()
                self._decode()

    def without(self, left_out: Sequence[int]) -> "CachedDataset":
        """Return the subset that lacks the images at these positions."""
        rows = sorted(set(range(len(self))) - set(left_out))
        kept = {
            name: getattr(self.labels, name)[rows] for name in ("input_boxes", "starts", "counts")
        }
        return replace(self, labels=self.labels._replace(**kept), rows=rows)

    def __len__(self) -> int:
        return len(self.labels.counts)

    def read(self, indices: Sequence[int], *, pinned: bool = False) -> Tensor:
        """Return these images as uint8 [image, y, x, 3].

        Without `fill_cache`, each is decoded as it is asked for.
        """
        shape = len(indices), self.side, self.side, 3
        pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=pinned)
        for index, square in zip(indices, pixels.numpy(), strict=True):
            row = self.rows[index] if self.rows else index
            if self._descriptor is None:
                square[:] = self._letterbox(row)
            elif os.preadv(self._descriptor, [square.data], row * square.nbytes) < square.nbytes:
                raise DatasetError(f"{self.path} is cut short; delete it, and run again")
        return pixels

    @cached_property
    def _descriptor(self) -> int | None:
        """The cache file's descriptor, or None if there was no file at the first read."""
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except FileNotFoundError:
            return None
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _letterbox(self, row: int) -> NDArray[np.uint8]:
        return Window.square(self.split.size(row), self.side).pixels(self.split.image(row))

    def _decode(self) -> None:
        name = self.split.name
        side = self.side
        folder = self.path.parent
        rows = range(len(self.split))
        needed = len(rows) * side * side * 3
        free = shutil.disk_usage(folder).free
        if needed > free:
            raise DatasetError(
                f"{folder}: the {name} images take {needed / 1e9:.1f} GB at {side} px, and "
                f"this disk has {free / 1e9:.1f} GB free; make room (the folder is safe to "
                "delete), link it to a larger disk, or lower model.resolution"
            )
        with (
            atomic_write(self.path) as draft,
            draft.open("wb") as file,
            ThreadPoolExecutor(os.cpu_count()) as threads,
        ):
            squares = (
                pixels
                for first in rows[::_IMAGES_AT_ONCE]
                for pixels in threads.map(self._letterbox, rows[first : first + _IMAGES_AT_ONCE])
            )
            title = f"Decoding {name} at {side} px"
            file.writelines(pixels.data for pixels in console.track(squares, title, len(rows)))
