"""Writes an audited dataset in the form that `yoloforge.data.store` reads."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from yoloforge.data.audit import Audit, Checked
from yoloforge.data.store import FORMAT, Coco, shard_path, to_xywh
from yoloforge.errors import DatasetError
from yoloforge.files import write_json

_SHARD_BYTES = 2**30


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


def write_dataset(audit: Audit, folder: Path) -> None:
    for split, images in audit.splits.items():
        coco = coco_labels(audit, split)
        for entry, place in zip(coco["images"], _write_shards(images, folder / split), strict=True):
            entry |= place
        write_json(folder / f"{split}.json", coco, indent=None)


def _write_shards(images: list[Checked], folder: Path) -> Iterator[dict[str, int]]:
    folder.mkdir(parents=True, exist_ok=True)
    shard = offset = 0
    shard_path(folder, shard).write_bytes(b"")  # DVC does not keep an empty folder
    for image in images:
        encoded = image.record.encoded()
        if hashlib.sha256(encoded).hexdigest() != image.sha256:
            raise DatasetError(f"{image.record.file}: changed while it was being read; run again")
        if offset and offset + len(encoded) > _SHARD_BYTES:
            shard, offset = shard + 1, 0
        with shard_path(folder, shard).open("ab" if offset else "wb") as file:
            file.write(encoded)
        yield {"shard": shard, "offset": offset, "length": len(encoded)}
        offset += len(encoded)
