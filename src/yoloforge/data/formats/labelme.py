"""LabelMe: a JSON file for each image, which may hold the image too."""

import base64
import math
from functools import partial
from typing import Any

from yoloforge.data.formats import parsing
from yoloforge.data.formats.parsing import declared_size, hull, is_set, json_in
from yoloforge.data.records import Dataset, Label, Record, class_name
from yoloforge.data.source.files import File
from yoloforge.data.source.index import SourceIndex
from yoloforge.structures.box_formats import Box

_WITHOUT_AREA = ("line", "linestrip", "point", "points")


def label_files(folder: SourceIndex) -> list[File]:
    def is_labelme(file: File) -> bool:
        text = file.sniff()
        return '"shapes"' in text and '"imagepath"' in text

    files = folder.offered(".json")
    if not any(map(is_labelme, files)):
        return []
    return [file for file in files if folder.has_image_for(file) or is_labelme(file)]


def read(folder: SourceIndex, files: list[File]) -> Dataset:
    dataset = Dataset("labelme")
    for file in files:
        with dataset.faults_at(file):
            document = json_in(file)
            if image := folder.image_of(file, document.get("imagePath") or ""):
                name, read_image = image.name, image.read
            elif document.get("imageData"):
                name, read_image = file.name, partial(_embedded_image, file)
            else:
                dataset.note("missing_image", file.name, "has no image; left out")
                continue
            labels = _labels(document["shapes"], name, dataset)
            size = declared_size(document.get("imageWidth"), document.get("imageHeight"))
            split = folder.split(file) or folder.split(image or file)
            dataset.records.append(Record(name, read_image, labels, file.name, split, size))
    return dataset


def _embedded_image(file: File) -> bytes:
    return base64.b64decode(f"{json_in(file)['imageData']}==")


def _labels(shapes: list[Any], image: str, dataset: Dataset) -> tuple[Label, ...]:
    """Polygons of one class that share a group are the parts of one object."""
    objects: dict[object, Label] = {}
    for index, shape in enumerate(shapes):
        kind, group = (shape.get("shape_type") or "polygon").strip().lower(), shape.get("group_id")
        if kind in _WITHOUT_AREA:
            dataset.note_shapes(image, [kind])
            continue
        name, box = class_name(shape["label"]), _box(kind, shape["points"])
        if name in ("__ignore__", "_background_"):
            dataset.note_shapes(image, [name])
            continue
        key = (name, group) if kind == "polygon" and group is not None else index
        if part := objects.get(key):
            box = hull([box[:2], box[2:], part.box[:2], part.box[2:]])
        flags = shape | (shape.get("flags") or {})
        objects[key] = Label(name, box, any(is_set(flags.get(f)) for f in parsing.CROWD_FLAGS))
    return tuple(objects.values())


def _box(kind: str, points: list[Any]) -> Box:
    if kind == "circle":  # its centre, and a point on its edge
        (x, y, _, _), edge = hull(points[:1]), hull(points[1:])[:2]
        return parsing.ellipse_box((x, y), (math.dist((x, y), edge),) * 2)
    return hull(points)
