"""LabelMe: a JSON file for each image, which may hold the image too."""

import base64
import math
from functools import partial
from typing import Any

from yoloforge.data.formats import parsing
from yoloforge.data.formats.parsing import declared_size, enclosing_box, is_set, parse_json
from yoloforge.data.records import Dataset, Label, Record, class_name
from yoloforge.data.source.files import File
from yoloforge.data.source.index import SourceIndex
from yoloforge.structures.box_formats import Box

_WITHOUT_AREA = ("line", "linestrip", "point", "points")


def label_files(source: SourceIndex) -> list[File]:
    def is_labelme(file: File) -> bool:
        text = file.sniff()
        return '"shapes"' in text and '"imagepath"' in text

    files = source.offered(".json")
    if not any(map(is_labelme, files)):
        return []
    return [file for file in files if source.has_image_for(file) or is_labelme(file)]


def read(source: SourceIndex, files: list[File]) -> Dataset:
    dataset = Dataset("labelme")
    for file in files:
        with dataset.faults_at(file):
            document = parse_json(file)
            if image := source.image_of(file, document.get("imagePath") or ""):
                name = image.name
                read_image = image.read
            elif document.get("imageData"):
                name = file.name
                read_image = partial(_embedded_image, file)
            else:
                dataset.note("missing_image", file.name, "has no image; left out")
                continue
            labels = _labels(document["shapes"], name, dataset)
            size = declared_size(document.get("imageWidth"), document.get("imageHeight"))
            split = source.split(file) or source.split(image or file)
            dataset.records.append(Record(name, read_image, labels, file.name, split, size))
    return dataset


def _embedded_image(file: File) -> bytes:
    return base64.b64decode(f"{parse_json(file)['imageData']}==")


def _labels(shapes: list[Any], image: str, dataset: Dataset) -> tuple[Label, ...]:
    """Return a label for each object. Polygons of one class and group are parts of one object."""
    objects: dict[object, Label] = {}
    for index, shape in enumerate(shapes):
        kind = (shape.get("shape_type") or "polygon").strip().lower()
        group = shape.get("group_id")
        if kind in _WITHOUT_AREA:
            dataset.note_shapes(image, [kind])
            continue
        name = class_name(shape["label"])
        box = _box(kind, shape["points"])
        if name in ("__ignore__", "_background_"):
            dataset.note_shapes(image, [name])
            continue
        key = (name, group) if kind == "polygon" and group is not None else index
        if part := objects.get(key):
            box = enclosing_box([box[:2], box[2:], part.box[:2], part.box[2:]])
        flags = shape | (shape.get("flags") or {})
        objects[key] = Label(name, box, any(is_set(flags.get(f)) for f in parsing.CROWD_FLAGS))
    return tuple(objects.values())


def _box(kind: str, points: list[Any]) -> Box:
    if kind == "circle":  # its centre, and a point on its edge
        centre = enclosing_box(points[:1])[:2]
        radius = math.dist(centre, enclosing_box(points[1:])[:2])
        return parsing.ellipse_bounds(centre, (radius, radius))
    return enclosing_box(points)
