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
from yoloforge.errors import DatasetError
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
    """One split of an ingested dataset. An image is known by its index in it."""

    def __init__(self, dataset: Path, name: str) -> None:
        self.name = name
        self._shards = dataset / name
        self._labels_file = dataset / f"{name}.json"

    @cached_property
    def coco(self) -> Coco:
        """The split's COCO document. It is parsed on first use, since `digest` does without it."""
        document = read_json(self._labels_file)
        version = document.get("info", {}).get("yoloforge_format", FORMAT)
        if version > FORMAT:
            raise DatasetError(
                f"{self._labels_file}: has format {version}, and this reads {FORMAT}; "
                "upgrade yoloforge"
            )
        return document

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
        """A hash of the labels and the pixels, since each image's own hash is in the COCO file."""
        return file_digest(self._labels_file)

    @cached_property
    def labels(self) -> list[list[Label]]:
        """Each image's labels."""
        names = {number: name for name, number in self.class_ids.items()}
        by_image = defaultdict(list)
        for entry in self.coco["annotations"]:
            name = names[entry["category_id"]]
            label = Label(name, from_xywh(entry["bbox"]), bool(entry["iscrowd"]))
            by_image[entry["image_id"]].append(label)
        return [by_image[image["id"]] for image in self.images]

    @cached_property
    def has_objects(self) -> bool:
        """Whether any box is not a crowd region. A split with none has no AP."""
        return any(not entry["iscrowd"] for entry in self.coco["annotations"])

    def spaced_indices(self, most: int) -> list[int]:
        """Return the indices of at most this many images, evenly spaced over the split."""
        count = min(most, len(self))
        return [number * len(self) // count for number in range(count)]

    def some_images(self, most: int) -> Iterator[Image.Image]:
        """Yield at most this many decoded images, evenly spaced over the split."""
        return map(self.image, self.spaced_indices(most))

    def subset(self, indices: Sequence[int]) -> Coco:
        """Return a COCO document of these images alone."""
        images = [self.images[index] for index in indices]
        ids = {image["id"] for image in images}
        annotations = [entry for entry in self.coco["annotations"] if entry["image_id"] in ids]
        return self.coco | {"images": images, "annotations": annotations}

    def size(self, index: int) -> tuple[int, int]:
        return self.images[index]["width"], self.images[index]["height"]

    def reader(self, index: int) -> Read:
        """Return a function that reads an image's bytes, and can be sent to another process."""
        entry = self.images[index]
        return partial(
            _read, shard_path(self._shards, entry["shard"]), entry["offset"], entry["length"]
        )

    def encoded(self, index: int) -> bytes:
        return self.reader(index)()

    def image(self, index: int) -> Image.Image:
        return decode(self.encoded(index))
