"""An ingested dataset. Each split is a COCO file, and a folder of shards that hold its images.

A shard is the original image files, end to end. An image's COCO entry says where it lies.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image

from yoloforge.data.audit import Audit, Checked
from yoloforge.data.images import decode
from yoloforge.data.records import Box, Label
from yoloforge.errors import DatasetError
from yoloforge.files import file_digest, read_json, write_json

FORMAT = 1
_SHARD_BYTES = 2**30

Coco = dict[str, Any]


def coco_labels(audit: Audit, split: str) -> Coco:
    """Nothing in the result depends on another split's boxes."""
    classes = audit.classes | (audit.test_only_classes if split == "test" else {})
    images = audit.splits[split]
    ids = [image.record.id for image in images]
    if None in ids or len(set(ids)) < len(ids):
        ids = list(range(1, len(images) + 1))
    entries: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, image in zip(ids, images, strict=True):
        width, height = image.size
        entry = {"id": image_id, "file_name": image.record.file, "width": width, "height": height}
        entries.append(entry | {"sha256": image.sha256})
        for label in image.labels:
            bbox = to_xywh(label.box)
            annotations.append(
                {
                    "id": len(annotations) + 1,  # pycocotools counts a match to id 0 as a miss
                    "image_id": image_id,
                    "category_id": classes[label.name],
                    "bbox": bbox,
                    "area": label.area or round(bbox[2] * bbox[3], 3),
                    "iscrowd": int(label.crowd),
                }
            )
    return {
        "info": {"description": split, "yoloforge_format": FORMAT},
        "categories": [{"id": number, "name": name} for name, number in classes.items()],
        "images": entries,
        "annotations": annotations,
    }


def to_xywh(box: Box) -> list[float]:
    x1, y1, x2, y2 = box
    return [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)]


def from_xywh(bbox: list[float]) -> Box:
    x, y, width, height = bbox
    return x, y, round(x + width, 3), round(y + height, 3)


def write_dataset(audit: Audit, folder: Path) -> None:
    for split, images in audit.splits.items():
        coco = coco_labels(audit, split)
        for entry, place in zip(coco["images"], _write_shards(images, folder / split), strict=True):
            entry |= place
        write_json(folder / f"{split}.json", coco, indent=None)


def _shard_path(folder: Path, shard: int) -> Path:
    return folder / f"{shard:05}.bin"


def _write_shards(images: list[Checked], folder: Path) -> Iterator[dict[str, int]]:
    folder.mkdir(parents=True, exist_ok=True)
    shard = offset = 0
    _shard_path(folder, shard).write_bytes(b"")  # DVC does not keep an empty folder
    for image in images:
        encoded = image.record.encoded()
        if hashlib.sha256(encoded).hexdigest() != image.sha256:
            raise DatasetError(f"{image.record.file}: changed while it was being read; run again")
        if offset and offset + len(encoded) > _SHARD_BYTES:
            shard, offset = shard + 1, 0
        with _shard_path(folder, shard).open("ab" if offset else "wb") as file:
            file.write(encoded)
        yield {"shard": shard, "offset": offset, "length": len(encoded)}
        offset += len(encoded)


class Split:
    """Reads one split. Images are known by their position in it."""

    def __init__(self, dataset: Path, name: str) -> None:
        self.name = name
        self._shards, self._labels_file = dataset / name, dataset / f"{name}.json"
        self.coco: Coco = read_json(self._labels_file)
        self.images: list[dict[str, Any]] = self.coco["images"]
        self.class_ids: dict[str, int] = {c["name"]: c["id"] for c in self.coco["categories"]}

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

    def size(self, index: int) -> tuple[int, int]:
        return self.images[index]["width"], self.images[index]["height"]

    def image(self, index: int) -> Image.Image:
        entry = self.images[index]
        with _shard_path(self._shards, entry["shard"]).open("rb") as file:
            file.seek(entry["offset"])
            return decode(file.read(entry["length"]))
