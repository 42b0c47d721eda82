"""An ingested dataset. Each split is a COCO file, and a folder of shards that hold its images.

A shard is the original image files, end to end. An image's COCO entry says where it lies.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from PIL import Image

from yoloforge.data.images import decode
from yoloforge.data.records import Label, Read
from yoloforge.structures.box_formats import from_xywh
from yoloforge.utils.files import file_digest, read_json

FORMAT = 1

Coco = dict[str, Any]


def shard_path(folder: Path, shard: int) -> Path:
    return folder / f"{shard:05}.bin"


def _read(shard: Path, offset: int, length: int) -> bytes:
    with shard.open("rb") as file:
        file.seek(offset)
        return file.read(length)


class Split:
    """Reads one split. Images are known by their position in it."""

    def __init__(self, dataset: Path, name: str) -> None:
        self.name = name
        self._shards, self._labels_file = dataset / name, dataset / f"{name}.json"

    @cached_property
    def coco(self) -> Coco:
        """Parsed on first use, since `digest` does without it."""
        return read_json(self._labels_file)

    @property
    def images(self) -> list[dict[str, Any]]:
        return self.coco["images"]

    @cached_property
    def class_ids(self) -> dict[str, int]:
        return {category["name"]: category["id"] for category in self.coco["categories"]}

    def __len__(self) -> int:
        return len(self.images)

    @cached_property
    def digest(self) -> str:
        """Covers the pixels as well as the labels, since each image's hash is in the file."""
        return file_digest(self._labels_file)

    @cached_property
    def labels(self) -> list[list[Label]]:
        names = {number: name for name, number in self.class_ids.items()}
        by_image = defaultdict(list)
        for entry in self.coco["annotations"]:
            name, crowd = names[entry["category_id"]], bool(entry["iscrowd"])
            by_image[entry["image_id"]].append(Label(name, from_xywh(entry["bbox"]), crowd))
        return [by_image[image["id"]] for image in self.images]

    @cached_property
    def has_objects(self) -> bool:
        """Without any, a split has no AP."""
        return any(not entry["iscrowd"] for entry in self.coco["annotations"])

    def spread(self, most: int) -> list[int]:
        """The positions of all its images, or of so many from all over it."""
        count = min(most, len(self))
        return [number * len(self) // count for number in range(count)]

    def some_images(self, most: int) -> Iterator[Image.Image]:
        return map(self.image, self.spread(most))

    def part(self, indices: Sequence[int]) -> Coco:
        """The labels of these images alone."""
        images = [self.images[index] for index in indices]
        ids = {image["id"] for image in images}
        annotations = [entry for entry in self.coco["annotations"] if entry["image_id"] in ids]
        return self.coco | {"images": images, "annotations": annotations}

    def size(self, index: int) -> tuple[int, int]:
        return self.images[index]["width"], self.images[index]["height"]

    def reader(self, index: int) -> Read:
        entry = self.images[index]
        return partial(
            _read, shard_path(self._shards, entry["shard"]), entry["offset"], entry["length"]
        )

    def encoded(self, index: int) -> bytes:
        return self.reader(index)()

    def image(self, index: int) -> Image.Image:
        return decode(self.encoded(index))
