"""An ingested dataset, mended and fixed, as a COCO or YOLO folder for other tools."""

import json
from pathlib import Path, PurePosixPath
from typing import Literal

from yoloforge import console
from yoloforge.data.store import Split
from yoloforge.data.tree import folded
from yoloforge.files import write_json

LabelFormat = Literal["coco", "yolo"]


def export_dataset(splits: list[Split], label_format: LabelFormat, folder: Path) -> None:
    """Both have their images in images/<split>/."""
    classes = list({name: None for split in splits for name in split.class_ids})
    for split in splits:
        names = _names(split)
        (images := folder / "images" / split.name).mkdir(parents=True)
        for index, name in console.track(enumerate(names), f"Writing {split.name}", len(names)):
            (images / name).write_bytes(split.encoded(index))
        if label_format == "coco":
            _write_coco(split, names, folder / f"annotations/instances_{split.name}.json")
        else:
            _write_yolo(split, names, classes, folder / "labels" / split.name)
    if label_format == "yolo":
        lines = [f"{split.name}: images/{split.name}\n" for split in splits]
        lines += ["names:\n"]
        lines += [
            f"  {n}: {json.dumps(name, ensure_ascii=False)}\n" for n, name in enumerate(classes)
        ]
        (folder / "data.yaml").write_text("".join(lines), "utf-8")


def _names(split: Split) -> list[str]:
    """Without their folders, and with a number where two would share a label file."""
    names, taken = [], set()
    for index, image in enumerate(split.images):
        path = PurePosixPath(image["file_name"])
        stem = path.stem
        while folded(stem) in taken:
            stem = f"{stem}_{index}"
        taken.add(folded(stem))
        names.append(stem + (".png" if path.suffix.lower() == ".json" else path.suffix))
    return names


def _write_coco(split: Split, names: list[str], path: Path) -> None:
    images = [
        {"id": image["id"], "file_name": name, "width": image["width"], "height": image["height"]}
        for image, name in zip(split.images, names, strict=True)
    ]
    write_json(path, split.coco | {"images": images}, indent=None)


def _write_yolo(split: Split, names: list[str], classes: list[str], folder: Path) -> None:
    """YOLO has no crowd regions, so they are left out."""
    folder.mkdir(parents=True)
    number = {name: position for position, name in enumerate(classes)}
    for index, name in enumerate(names):
        width, height = split.size(index)
        rows = [
            f"{number[label.name]} {(x1 + x2) / 2 / width:.8f} {(y1 + y2) / 2 / height:.8f} "
            f"{(x2 - x1) / width:.8f} {(y2 - y1) / height:.8f}\n"
            for label in split.labels[index]
            for x1, y1, x2, y2 in [label.box]
            if not label.crowd
        ]
        (folder / name).with_suffix(".txt").write_text("".join(rows))
