"""Exports an ingested dataset, with its repairs and fixes, as a COCO or YOLO folder."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Literal

from yoloforge.data.shards import Split
from yoloforge.data.source.files import Names
from yoloforge.structures.box_formats import Box, Size
from yoloforge.utils import console
from yoloforge.utils.files import write_json

LabelFormat = Literal["coco", "yolo"]


def export_dataset(splits: list[Split], label_format: LabelFormat, folder: Path) -> None:
    """Write the splits' labels in this format, and their images in images/<split>/."""
    classes = list({name: None for split in splits for name in split.class_ids})
    for split in splits:
        names = _file_names(split)
        images = folder / "images" / split.name
        images.mkdir(parents=True)
        for index, name in console.track(enumerate(names), f"Writing {split.name}", len(names)):
            (images / name).write_bytes(split.encoded(index))
        if label_format == "coco":
            _write_coco(split, names, folder / f"annotations/instances_{split.name}.json")
        else:
            _write_yolo(split, names, classes, folder / "labels" / split.name)
    if label_format == "yolo":
        write_yolo_yaml(folder, {s.name: f"images/{s.name}" for s in splits}, classes)


def write_yolo_yaml(
    folder: Path, splits: Mapping[str, str], classes: Sequence[str], note: str = ""
) -> None:
    """Write data.yaml, with each split's image folder and the class names."""
    lines = [f"# {note}"] if note else []
    lines += [*(f"{split}: {images}" for split, images in splits.items()), "names:"]
    lines += [f"  {n}: {json.dumps(name, ensure_ascii=False)}" for n, name in enumerate(classes)]
    (folder / "data.yaml").write_text("\n".join(lines) + "\n", "utf-8")


def yolo_row(class_number: int, box: Box, size: Size) -> str:
    """Return a box as a line of a YOLO label file: class, centre and size, in fractions."""
    x1, y1, x2, y2 = box
    width, height = size
    shares = (x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height
    return f"{class_number} {' '.join(f'{share:.8f}' for share in shares)}\n"


def _file_names(split: Split) -> list[str]:
    """Return the images' names without folders, numbered where two would share a label file."""
    names = Names()
    paths = (PurePosixPath(image["file_name"]) for image in split.images)
    return [
        names.unique(path.stem) + (".png" if path.suffix.lower() == ".json" else path.suffix)
        for path in paths
    ]


def _write_coco(split: Split, names: list[str], path: Path) -> None:
    images = [
        {"id": image["id"], "file_name": name, "width": image["width"], "height": image["height"]}
        for image, name in zip(split.images, names, strict=True)
    ]
    write_json(path, split.coco | {"images": images}, indent=None)


def _write_yolo(split: Split, names: list[str], classes: list[str], folder: Path) -> None:
    """Write a label file for each image, without crowd regions, which YOLO lacks."""
    folder.mkdir(parents=True)
    number = {name: position for position, name in enumerate(classes)}
    for index, name in enumerate(names):
        objects = (label for label in split.labels[index] if not label.crowd)
        rows = [yolo_row(number[label.name], label.box, split.size(index)) for label in objects]
        (folder / name).with_suffix(".txt").write_text("".join(rows))
