"""COCO JSON: one file for the dataset or for each split."""

from typing import Any

from yoloforge.data.formats.parsing import (
    declared_size,
    enclosing_box,
    is_set,
    parse_json,
    parse_number,
    rotated_box_bounds,
)
from yoloforge.data.records import Dataset, Label, Record, class_name, loosely
from yoloforge.data.source.files import File
from yoloforge.data.source.index import SourceIndex

_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_")


def label_files(source: SourceIndex) -> list[File]:
    def is_coco(file: File) -> bool:
        text = file.sniff().strip()
        keys = ('"images"' in text) + ('"annotations"' in text)
        needed = 2 if text.endswith("}") else 1  # a file that was cut short may lack one
        return not text.startswith("[") and keys >= needed

    files = source.offered(".json")
    others = [file for file in files if file.stem.startswith(_OTHER_TASKS)]
    boxes = [file for file in files if file not in others]
    return list(filter(is_coco, boxes)) or list(filter(is_coco, others))


def read(source: SourceIndex, files: list[File]) -> Dataset:
    dataset = Dataset("coco")
    for file in sorted(files, key=lambda f: source.split_of_list(f) != "train"):  # train's ids win
        with dataset.faults_at(file):
            _read_document(parse_json(file, _without_mask), file, source, dataset)
    return dataset


def _without_mask(entry: dict[str, Any]) -> dict[str, Any]:
    """Drop an annotation's mask as soon as it is parsed, since masks are most of a file."""
    if entry.get("bbox"):
        entry.pop("segmentation", None)
    return entry


def _id(value: object) -> str:
    """Return an id as text, so that 7, 7.0 and "7" are one id."""
    return str(value).removesuffix(".0")


def _read_document(document: Any, file: File, source: SourceIndex, dataset: Dataset) -> None:
    names = _read_classes(document, file, dataset)
    split = source.split_of_list(file)
    labels: dict[str, list[Label]] = {_id(image["id"]): [] for image in document["images"]}
    if len(labels) < len(document["images"]):
        dataset.fault(file, "two images have one id; give each its own")
    for index, entry in enumerate(document["annotations"], 1):
        with dataset.faults_at(f"{file}: annotation number {index}"):
            for key, listed in (("image_id", labels), ("category_id", names)):
                if _id(entry[key]) not in listed:
                    raise ValueError(f"{key} {entry[key]} is not listed in the file")
            labels[_id(entry["image_id"])].append(_label(entry, names[_id(entry["category_id"])]))

    for index, entry in enumerate(document["images"], 1):
        with dataset.faults_at(f"{file}: image number {index}"):
            written = entry.get("file_name") or entry.get("coco_url")
            image_id = entry["id"]
            if not written:
                raise ValueError("it has no file_name")
            if not (image := source.image_named(written, file, split)):
                dataset.note_missing(written, file.name)
                continue
            dataset.records.append(
                Record(
                    image.name,
                    image.read,
                    tuple(labels[_id(image_id)]),
                    origin=file.name,
                    split=split or source.split(image),
                    size=declared_size(entry.get("width"), entry.get("height")),
                    id=int(image_id) if isinstance(image_id, int | float) else None,
                )
            )


def _label(entry: Any, name: str) -> Label:
    polygons = entry.get("segmentation")
    if polygons and isinstance(polygons, list):  # only an entry with no bbox keeps its mask
        box = enclosing_box(point for p in polygons for point in zip(p[::2], p[1::2], strict=True))
    elif isinstance(entry["bbox"], list) and len(entry["bbox"]) == 4:
        x, y, width, height = (parse_number(value, "a value of bbox") for value in entry["bbox"])
        is_xyxy = entry.get("bbox_mode") == 0  # detectron2's mark
        attributes = entry.get("attributes") or {}  # where CVAT writes a rotation
        degrees = parse_number(attributes.get("rotation") or 0, "rotation")
        box = (
            (x, y, width, height)
            if is_xyxy
            else rotated_box_bounds((x, y, x + width, y + height), degrees)
        )
    else:
        raise ValueError(f"bbox is {entry['bbox']}, but must be [x, y, width, height]")
    area = parse_number(entry.get("area") or 0, "area")
    return Label(name, box, is_set(entry.get("iscrowd")), area if area > 0 else None)


def _read_classes(document: Any, file: File, dataset: Dataset) -> dict[str, str]:
    """Add a file's classes to the dataset's, by name, and return the name of each of its ids."""
    categories = document["categories"]
    names = {_id(category["id"]): class_name(category["name"]) for category in categories}
    if len(names) < len(categories):
        raise ValueError("two categories have one id")
    parents = {str(c.get("supercategory")) for c in categories if _id(c["id"]) != "0"}
    used = {_id(entry.get("category_id")) for entry in document["annotations"]}
    if "0" in names and "0" not in used and names["0"] in parents:
        del names["0"]  # Roboflow's dummy parent of all the real classes

    dataset.class_file = dataset.class_file or file.name
    earlier = {loosely(name): name for name in dataset.classes.keys() - set(names.values())}
    for key, name in names.items():
        if name not in dataset.classes and (spelt := earlier.get(loosely(name))):
            dataset.note("similar_classes", file.name, f"{name!r} is read as {spelt!r}")
            name = names[key] = spelt
        file_id = round(parse_number(key, "a category's id"))
        taken = dataset.classes.values()
        kept_id = dataset.classes.setdefault(name, max(taken) + 1 if file_id in taken else file_id)
        if kept_id != file_id:
            message = f"class {name!r} has the id {file_id} here, and was given {kept_id}"
            dataset.note("class_id", file.name, message)
    return names
