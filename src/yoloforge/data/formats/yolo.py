"""YOLO text: a file of rows for each image, with class names in a YAML file or a list."""

import re
from pathlib import Path
from typing import Any

from yoloforge.data.folder import Folder, read_text, written_parts
from yoloforge.data.images import IMAGE_SUFFIXES
from yoloforge.data.records import SPLITS, Dataset, Label, Record, class_name
from yoloforge.data.splits import split_named
from yoloforge.errors import DatasetError
from yoloforge.yaml_files import read_yaml

_NAME_LISTS = ("classes.txt", "labels.txt", "names.txt")
_ROW_START = re.compile(rb"^\W*\d+(\.0*)?[ \t,;]+[-.\d]", re.MULTILINE)
_NUMBERS = re.compile(r"^\W*\d|\d[\s.,;]+\d.*\d[\s.,;]+\d")
"""A row that is meant as a label: it starts with a digit, or holds several numbers."""
_MOST_OVERHANG = 1.5
"""A coordinate past this is taken for pixels, and not for a box that overhangs its image."""


def label_files(folder: Folder) -> list[Path]:
    if folder.source != folder.root and not folder.offered(".yaml", ".yml", ".names", ".txt"):
        return []
    files = [path for path in folder.with_suffix(".txt") if path.name.lower() not in _NAME_LISTS]
    return files if any(map(_has_rows, files)) else []


def _has_rows(path: Path) -> bool:
    return bool(_ROW_START.search(path.read_bytes()))


def _is_image_list(path: Path) -> bool:
    lines = path.read_bytes().decode(errors="replace").lower().splitlines()
    return any(line.strip().endswith(tuple(IMAGE_SUFFIXES)) for line in lines)


def read(folder: Folder, files: list[Path]) -> Dataset:
    dataset = Dataset("yolo")
    config = _read_config(folder)
    names = _read_names(config, folder)
    keypoints = "kpt_shape" in config  # they follow the box in each row
    dataset.classes = {name: number for number, name in names.items()}

    label_file: dict[Path, Path] = {}
    for path in files:
        if (image := folder.image_of(path)) is None:
            if _has_rows(path):
                dataset.note("missing_image", folder.name(path), "has no image; left out")
        elif label_file.setdefault(image, path) != path:
            dataset.faults.append(f"{path}: labels the same image as {label_file[image]}")

    listed = _listed_splits(config, folder, dataset)
    listed_splits = set(listed.values())  # a folder of any other split was forgotten, and is kept
    for image in folder.images:
        file, rows = folder.name(image), label_file.get(image)
        split = listed.get(image) or folder.split(image) or (folder.split(rows) if rows else None)
        if listed and image not in listed and (split is None or split in listed_splits):
            dataset.note("unlisted_image", file, "in none of the dataset's splits; left out")
            continue
        labels = _read_rows(rows, folder.name(rows), names, keypoints, dataset) if rows else ()
        if rows is None:
            dataset.note("missing_label_file", file, "has no label file; kept as background")
        elif not labels:
            dataset.note("empty_label_file", file, "its label file is empty; kept as background")
        dataset.records.append(
            Record(file=file, image=image, labels=labels, split=split, relative=True)
        )
    first = {finding.kind: finding for finding in reversed(dataset.findings)}
    if {"missing_folder", "unlisted_image"} <= first.keys():
        entry, stray = first["missing_folder"].file, first["unlisted_image"].file
        dataset.faults.append(f"{entry} has no images, and {stray} is in no split; mend that path")
    return dataset


def _read_config(folder: Folder) -> dict[str, Any]:
    """The dataset's YAML file, with lower-case keys, or nothing where it has none."""
    configs = {}
    for path in folder.offered(".yaml", ".yml"):
        might_be = b"names" in path.read_bytes().lower().replace(b"\0", b"")  # UTF-16 too
        if might_be and isinstance(document := read_yaml(path), dict):
            config = {str(key).lower(): value for key, value in document.items()}
            if "names" in config:
                configs[path] = config
    if any(config != next(iter(configs.values())) for config in configs.values()):
        choices = " and ".join(map(str, configs))
        raise DatasetError(f"{choices} describe different datasets; give one as the source")
    return next(iter(configs.values()), {})


def _read_names(config: dict[str, Any], folder: Folder) -> dict[int, str]:
    names = config.get("names")
    if names is None:
        lists = {
            tuple(filter(None, map(str.strip, read_text(path).splitlines()))): path
            for path in folder.files
            if path.name.lower() in _NAME_LISTS or path.suffix.lower() == ".names"
        }
        if len(lists) != 1:
            found = " and ".join(map(str, lists.values())) + " disagree" if lists else "found none"
            raise DatasetError(
                f"{folder.source}: YOLO labels need one list of class names ({found}); "
                "add classes.txt with a name on each line, or data.yaml with `names`"
            )
        names = list(next(iter(lists)))
    if isinstance(names, list):
        names = dict(enumerate(names))
    pairs = names.items() if isinstance(names, dict) else []
    by_id = {int(key): class_name(name) for key, name in pairs if str(key).isdecimal()}
    if not by_id or len(set(by_id.values())) != len(names):
        raise DatasetError(f"{folder.source}: `names` must list each class once, but is {names}")
    return by_id


def _listed_splits(config: dict[str, Any], folder: Folder, dataset: Dataset) -> dict[Path, str]:
    """The split that the YAML file, or a list such as train.txt, gives each image."""
    entries = [
        (split, str(entry))
        for key, value in config.items()
        if (split := split_named(key)) and value
        for entry in (value if isinstance(value, list) else [value])
    ] or [
        (split, folder.name(path))
        for path in folder.with_suffix(".txt")
        if (split := folder.split_named(path.stem)) and _is_image_list(path)
    ]
    listed: dict[Path, str] = {}
    for split, entry in sorted(entries, key=lambda pair: SPLITS.index(pair[0])):
        images = _images_in(entry, split, folder, dataset)
        others = set(listed.values()) - {split}
        if not images:
            dataset.note("missing_folder", entry, f"is given as {split}, but has no images here")
        elif others - {listed[image] for image in listed.keys() - images}:  # it would empty one
            message = f"{split} repeats images of another split; a {split} split is made instead"
            dataset.note("repeated_split", entry, message)
        else:
            listed.update(dict.fromkeys(images, split))  # in an overlap, the held-out split wins
    return listed


def _images_in(entry: str, split: str, folder: Folder, dataset: Dataset) -> list[Path]:
    """The images of a folder or a list, found by the longest tail of its path that exists here."""
    parts = written_parts(entry)
    is_list = entry.strip().lower().endswith(".txt")
    names = {p: f"/{folder.name(p).lower()}/" for p in (folder.files if is_list else folder.images)}
    found: list[Path] = []
    while parts and not found:
        tail = f"/{'/'.join(parts)}/"
        found = [path for path, name in names.items() if name.startswith(tail)]
        if len(parts) > 1 or split_named(parts[0]):  # a bare "images" would match every split
            found = found or [path for path, name in names.items() if tail in name]
        parts = parts[1:]
    if not (is_list and found):
        return found
    images = []
    for line in filter(str.strip, read_text(found[0]).splitlines()):
        if image := folder.image_named(line, found[0], split):
            images.append(image)
        else:
            message = f"listed in {folder.name(found[0])}, but there is no such image; left out"
            dataset.note("missing_image", line.strip(), message)
    return images


def _read_rows(
    path: Path, name: str, names: dict[int, str], keypoints: bool, dataset: Dataset
) -> tuple[Label, ...]:
    lines = enumerate(read_text(path).splitlines(), 1)
    rows = [(n, row) for n, row in lines if _fields(row) and not row.lstrip().startswith("#")]
    # Text above the first row of numbers is a heading. With no such row, it is a bad row.
    start = next((index for index, (_, row) in enumerate(rows) if _NUMBERS.search(row)), 0)
    for number, row in rows[:start]:
        dataset.note("heading_row", name, f"line {number}, {row[:40]!r}, is no label; skipped")
    labels = []
    for number, row in rows[start:]:
        try:
            labels.append(_label(_fields(row)[: 5 if keypoints else None], names))
        except ValueError as error:
            dataset.faults.append(f"{path}:{number}: {error}")
    return tuple(labels)


def _fields(row: str) -> list[str]:
    """Splits at spaces or semicolons, where a comma is a decimal mark, or else at commas."""
    fields = [field.strip(',"') for field in re.split(r"[\s;]+", row)]
    if len(list(filter(None, fields))) < 5:
        fields = re.split(r'[\s;,"]+', row)
    return [field.replace(",", ".") for field in fields if field]


def _label(fields: list[str], names: dict[int, str]) -> Label:
    if len(fields) < 5 or len(fields) % 2 == 0:
        raise ValueError(f"{len(fields)} values; write `class x y width height`, or a polygon")
    try:
        number, *values = map(float, fields)
    except ValueError:
        raise ValueError(f"{' '.join(fields)!r} is not a row of numbers") from None
    if number not in names:
        raise ValueError(
            f"class {fields[0]} is outside 0..{max(names, default=0)}; "
            "add it to the class names or fix the label"
        )
    if not all(abs(value) <= _MOST_OVERHANG for value in values):
        raise ValueError("coordinates must be fractions of the image's sides, from 0 to 1")
    if len(values) == 4:
        x, y, width, height = values
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    else:
        box = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    return Label(names[int(number)], box)
