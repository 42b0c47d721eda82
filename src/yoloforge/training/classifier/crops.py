"""Pictures to pretrain a classifier on: a folder per class, or crops of the training boxes."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from yoloforge.data.images import read_image
from yoloforge.data.shards import Split
from yoloforge.data.source.class_folders import class_folders
from yoloforge.errors import DatasetError
from yoloforge.structures.box_formats import Box
from yoloforge.structures.window import FILL, Window
from yoloforge.utils import console

_CONTEXT = 1.4
"""A crop's side, as a multiple of its box's longer one."""
_BACKGROUND_TRIES, _BACKGROUNDS_EACH = 20, 2
_MOST_CROPS = 100_000
"""Larger datasets give a sample."""


@dataclass(frozen=True)
class Group:
    """Pictures that come from one image."""

    classes: list[int]
    load: Callable[[], list[Image.Image]]


@dataclass(frozen=True)
class Pictures:
    class_count: int
    groups: list[Group]

    @property
    def classes(self) -> NDArray[np.int64]:
        return np.array([index for group in self.groups for index in group.classes])

    def decode(self, side: int, scratch: Path) -> NDArray[np.uint8]:
        """[picture, y, x, 3], in a mapped file, so that there may be more than memory holds."""
        ends = np.cumsum([len(group.classes) for group in self.groups])
        pixels = np.memmap(scratch / "pixels", np.uint8, "w+", shape=(ends[-1], side, side, 3))

        def fill(group: Group, end: int) -> None:
            for index, picture in enumerate(group.load(), end - len(group.classes)):
                pixels[index] = Window.square(picture.size, side).pixels(picture)

        with ThreadPoolExecutor(os.cpu_count()) as threads:
            list(console.track(threads.map(fill, self.groups, ends), "Decoding", len(ends)))
        return pixels


def from_folders(source: Path) -> Pictures:
    classes = class_folders(source).values()
    groups = [
        Group([k], partial(_whole, path)) for k, paths in enumerate(classes) for path in paths
    ]
    return Pictures(len(classes), groups)


def _whole(path: Path) -> list[Image.Image]:
    return [read_image(path)]


def from_boxes(split: Split, seed: int) -> Pictures:
    """One more class holds crops of the background, which gives even a lone class a task."""
    rng, names = np.random.default_rng(seed), list(split.class_ids)
    groups, crops = [], 0
    for index in rng.permutation(len(split)).tolist():
        objects = [label for label in split.labels[index] if not label.crowd]
        empty = list(_backgrounds(split, index, rng))
        classes = [names.index(label.name) for label in objects] + [len(names)] * len(empty)
        boxes = [label.box for label in objects] + empty
        if classes and crops < _MOST_CROPS:
            groups.append(Group(classes, partial(_crops, split, index, boxes)))
            crops += len(classes)
    if len({index for group in groups for index in group.classes}) < 2:
        raise DatasetError(
            "pretrain: the training boxes are of one class and leave no background, so there is "
            "nothing to tell apart; set pretrain.source, or pretrain.epochs to 0"
        )
    return Pictures(len(names) + 1, groups)


def _backgrounds(split: Split, index: int, rng: np.random.Generator) -> Iterator[Box]:
    """Places where no label is, of the sizes that the image's boxes have."""
    boxes = np.array([label.box for label in split.labels[index]]).reshape(-1, 4)
    size, found = np.array(split.size(index)), 0
    for _ in range(_BACKGROUND_TRIES):
        extent = rng.choice(boxes[:, 2:] - boxes[:, :2]) if len(boxes) else size / 4
        corner = rng.uniform(0, 1, 2) * (size - extent)
        touches = ((corner < boxes[:, 2:]) & (corner + extent > boxes[:, :2])).all(1).any()
        if not touches and found < _BACKGROUNDS_EACH:
            found += 1
            yield (corner[0], corner[1], corner[0] + extent[0], corner[1] + extent[1])


def _crops(split: Split, index: int, boxes: list[Box]) -> list[Image.Image]:
    image, crops = split.image(index), []
    for x1, y1, x2, y2 in boxes:
        side = max(2, round(_CONTEXT * max(x2 - x1, y2 - y1)))
        crop = Image.new("RGB", (side, side), (FILL,) * 3)
        crop.paste(image, (round((side - x1 - x2) / 2), round((side - y1 - y2) / 2)))
        crops.append(crop)
    return crops
