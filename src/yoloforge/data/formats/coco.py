"""COCO JSON: one file for the dataset or for each split."""

import json
from pathlib import Path
from typing import Any

from yoloforge.data.folder import Folder
from yoloforge.data.records import Dataset, Label, Record, class_name
from yoloforge.errors import DatasetError

_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_")


def label_files(folder: Folder) -> list[Path]:
    def is_coco(path: Path) -> bool:
        text = path.read_bytes()
        return b'"images"' in text and b'"annotations"' in text

    files = folder.offered(".json")
    boxes = [path for path in files if not path.name.lower().startswith(_OTHER_TASKS)]
    return list(filter(is_coco, boxes or files))


def read(folder: Folder, files: list[Path]) -> Dataset:
    dataset = Dataset("coco")
    splits = {path: folder.split_named(path.stem) or folder.split(path) for path in files}
    for path in sorted(files, key=lambda path: splits[path] != "train"):  # train's ids come first
        document = load_json(path)
        try:
            _read_document(document, path, splits[path], folder, dataset)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            dataset.faults.append(f"{path}: not COCO labels ({explain(error)})")
    return dataset


def load_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"{path}: not valid JSON ({error})") from None


def explain(error: Exception) -> str:
    return f"the key {error} is missing" if isinstance(error, KeyError) else str(error)


def _read_document(
    document: Any, path: Path, split: str | None, folder: Folder, dataset: Dataset
) -> None:
    names = _read_classes(document, folder.name(path), dataset)
    labels: dict[str, list[Label]] = {str(image["id"]): [] for image in document["images"]}
    if len(labels) < len(document["images"]):
        dataset.faults.append(f"{path}: two images have one id; give each its own")
    for number, entry in enumerate(document["annotations"], 1):
        try:
            for key, listed in (("image_id", labels), ("category_id", names)):
                if str(entry[key]) not in listed:
                    raise ValueError(f"{key} {entry[key]} is not listed in the file")
            labels[str(entry["image_id"])].append(_label(entry, names[str(entry["category_id"])]))
        except (KeyError, OverflowError, TypeError, ValueError) as error:
            dataset.faults.append(f"{path}: annotation number {number}: {explain(error)}")

    for entry in document["images"]:
        image = folder.image_named(entry["file_name"], path, split)
        if image is None:
            message = f"listed in {folder.name(path)}, but there is no such image; left out"
            dataset.note("missing_image", entry["file_name"], message)
            continue
        size = _side(entry, "width"), _side(entry, "height")
        dataset.records.append(
            Record(
                file=folder.name(image),
                image=image,
                labels=tuple(labels[str(entry["id"])]),
                split=split or folder.split(image),
                size=size if all(size) else None,
                id=entry["id"] if isinstance(entry["id"], int) else None,
            )
        )


def _side(image: Any, key: str) -> int:
    try:
        return round(float(image.get(key) or 0))
    except (OverflowError, TypeError, ValueError):
        raise ValueError(f"the {key} of {image['file_name']} is {image[key]!r}") from None


def _label(entry: Any, name: str) -> Label:
    if len(entry["bbox"]) != 4:
        raise ValueError(f"bbox is {entry['bbox']}, but must be [x, y, width, height]")
    x, y, width, height = map(float, entry["bbox"])
    crowd, area = bool(int(entry.get("iscrowd") or 0)), float(entry.get("area") or 0)
    return Label(name, (x, y, x + width, y + height), crowd, area if area > 0 else None)


def _read_classes(document: Any, file: str, dataset: Dataset) -> dict[str, str]:
    """Adds a file's classes to the dataset's, by name. Gives the name of each of the file's ids."""
    categories = document["categories"]
    names = {str(category["id"]): class_name(category["name"]) for category in categories}
    if len(names) < len(categories):
        raise ValueError("two categories have one id")
    used = {str(entry.get("category_id")) for entry in document["annotations"]}
    parents = {category.get("supercategory") for category in categories[1:]}
    for category in categories:
        own_id, name = int(category["id"]), names[str(category["id"])]
        if own_id == 0 and "0" not in used and name in parents:
            continue  # Roboflow's dummy parent of all the real classes
        taken = dataset.classes.values()
        kept_id = dataset.classes.setdefault(name, max(taken) + 1 if own_id in taken else own_id)
        if kept_id != own_id:
            message = f"the files disagree on ids; class {name!r} is {kept_id}, not {own_id}"
            dataset.note("class_id", file, message)
    return names
