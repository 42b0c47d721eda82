"""The data to pretrain a classifier on: a folder per class, or crops of the training boxes."""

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
_BACKGROUND_TRIES = 20
_BACKGROUNDS_PER_IMAGE = 2
_MAX_CROPS = 100_000
"""The number of crops at which a large dataset is cut to a random sample."""


@dataclass(frozen=True)
class SampleGroup:
    """The samples that come from one image, and so are held out together."""

    classes: list[int]
    load: Callable[[], list[Image.Image]]


@dataclass(frozen=True)
class ClassificationDataset:
    """A classification dataset, whose samples are loaded only when it is decoded."""

    class_count: int
    groups: list[SampleGroup]

    @property
    def classes(self) -> NDArray[np.int64]:
        """The class index of each sample."""
        return np.array([index for group in self.groups for index in group.classes])

    def decode(self, side: int, scratch: Path) -> NDArray[np.uint8]:
        """Return all samples, letterboxed, as uint8 [sample, y, x, 3].

        The array is a mapped file in `scratch`, so it may be larger than memory.
        """
        ends = np.cumsum([len(group.classes) for group in self.groups])
        pixels = np.memmap(scratch / "pixels", np.uint8, "w+", shape=(ends[-1], side, side, 3))

        def fill(group: SampleGroup, end: int) -> None:
            for index, picture in enumerate(group.load(), end - len(group.classes)):
                pixels[index] = Window.square(picture.size, side).pixels(picture)

        with ThreadPoolExecutor(os.cpu_count()) as threads:
            list(console.track(threads.map(fill, self.groups, ends), "Decoding", len(ends)))
        return pixels


def from_folders(source: Path) -> ClassificationDataset:
    """Return the dataset in `source`, which has a folder of images for each class."""
    classes = class_folders(source).values()
    groups = [
        SampleGroup([k], partial(_load_whole_image, path))
        for k, paths in enumerate(classes)
        for path in paths
    ]
    return ClassificationDataset(len(classes), groups)


def _load_whole_image(path: Path) -> list[Image.Image]:
    return [read_image(path)]


def from_boxes(split: Split, seed: int) -> ClassificationDataset:
    """Return a dataset of crops around the split's boxes.

    One more class holds crops of the background, which gives even a lone class a task.
    """
    rng = np.random.default_rng(seed)
    names = list(split.class_ids)
    groups = []
    crops = 0
    for index in rng.permutation(len(split)).tolist():
        objects = [label for label in split.labels[index] if not label.crowd]
        backgrounds = list(_background_boxes(split, index, rng))
        classes = [names.index(label.name) for label in objects] + [len(names)] * len(backgrounds)
        boxes = [label.box for label in objects] + backgrounds
        if classes and crops < _MAX_CROPS:
            groups.append(SampleGroup(classes, partial(_load_crops, split, index, boxes)))
            crops += len(classes)
    if len({index for group in groups for index in group.classes}) < 2:
        raise DatasetError(
            "pretrain: the training boxes are of one class and leave no background, so there is "
            "nothing to tell apart; set pretrain.source, or pretrain.epochs to 0"
        )
    return ClassificationDataset(len(names) + 1, groups)


def _background_boxes(split: Split, index: int, rng: np.random.Generator) -> Iterator[Box]:
    """Yield a few random boxes that overlap no label, of the sizes of the image's own boxes."""
    boxes = np.array([label.box for label in split.labels[index]]).reshape(-1, 4)
    size = np.array(split.size(index))
    count = 0
    for _ in range(_BACKGROUND_TRIES):
        extent = rng.choice(boxes[:, 2:] - boxes[:, :2]) if len(boxes) else size / 4
        corner = rng.uniform(0, 1, 2) * (size - extent)
        overlaps = ((corner < boxes[:, 2:]) & (corner + extent > boxes[:, :2])).all(1).any()
        if not overlaps and count < _BACKGROUNDS_PER_IMAGE:
            count += 1
            yield (corner[0], corner[1], corner[0] + extent[0], corner[1] + extent[1])


def _load_crops(split: Split, index: int, boxes: list[Box]) -> list[Image.Image]:
    """Return a square crop around each box, padded where it leaves the image."""
    image = split.image(index)
    crops = []
    for x1, y1, x2, y2 in boxes:
        side = max(2, round(_CONTEXT * max(x2 - x1, y2 - y1)))
        crop = Image.new("RGB", (side, side), (FILL,) * 3)
        crop.paste(image, (round((side - x1 - x2) / 2), round((side - y1 - y2) / 2)))
        crops.append(crop)
    return crops
