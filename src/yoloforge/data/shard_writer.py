"""Writes an audited dataset in the form that `yoloforge.data.shards` reads."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from yoloforge.data.audit.auditor import Audit
from yoloforge.data.records import CheckedImage, Read
from yoloforge.data.shards import FORMAT, Coco, shard_path
from yoloforge.errors import DatasetError
from yoloforge.structures.box_formats import to_xywh
from yoloforge.utils.files import write_json
from yoloforge.utils.parallel import on_all_cores

_SHARD_BYTES = 2**28


def coco_labels(audit: Audit, split: str) -> Coco:
    """Return one split's labels as a COCO document, which depends on no other split's boxes."""
    classes = audit.classes | (audit.test_only_classes if split == "test" else {})
    images = audit.splits[split]
    ids = [image.id for image in images]
    if None in ids or len(set(ids)) < len(ids):
        ids = list(range(1, len(images) + 1))
    entries: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, image in zip(ids, images, strict=True):
        width, height = image.size
        entry = {"id": image_id, "file_name": image.file, "width": width, "height": height}
        entries.append(
            entry | {"sha256": image.sha256} | ({"leak": image.leak} if image.leak else {})
        )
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
    fixes = {"fixes": audit.fixes[split]} if audit.fixes.get(split) else {}
    changes = {"classes": audit.changes} if audit.changes else {}  # for `compare` to follow
    return {
        "info": {"description": split, "yoloforge_format": FORMAT, **fixes, **changes},
        "categories": [{"id": number, "name": name} for name, number in classes.items()],
        "images": entries,
        "annotations": annotations,
    }


def write_dataset(audit: Audit, folder: Path) -> None:
    """Write each split's COCO file and shards.

    The labels are written while other cores copy the images.
    """
    shards: dict[Path, list[tuple[str, Read, str]]] = {}
    locations = {split: list(_shard_locations(images)) for split, images in audit.splits.items()}
    for split, images in audit.splits.items():
        shards[shard_path(folder / split, 0)] = []  # DVC does not keep an empty folder
        for image, location in zip(images, locations[split], strict=True):
            contents = shards.setdefault(shard_path(folder / split, location["shard"]), [])
            contents.append((image.file, image.read, image.sha256))
    count = sum(map(len, shards.values()))
    written = on_all_cores(_write_shard, list(shards.items()), "Writing shards", count)
    for split in audit.splits:
        coco = coco_labels(audit, split)
        for entry, location in zip(coco["images"], locations[split], strict=True):
            entry |= location
        write_json(folder / f"{split}.json", coco, indent=None)
    list(written)


def _shard_locations(images: list[CheckedImage]) -> Iterator[dict[str, int]]:
    """Yield each image's shard, offset and length."""
    shard = 0
    offset = 0
    for image in images:
        if offset and offset + image.length > _SHARD_BYTES:
            shard += 1
            offset = 0
        yield {"shard": shard, "offset": offset, "length": image.length}
        offset += image.length


def _write_shard(shard: tuple[Path, list[tuple[str, Read, str]]]) -> None:
    path, contents = shard
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for name, read, sha256 in contents:
            encoded = read()
            if hashlib.sha256(encoded).hexdigest() != sha256:
                raise DatasetError(f"{name}: changed while it was being read; run again")
            file.write(encoded)
