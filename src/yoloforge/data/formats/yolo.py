"""YOLO text: a file of rows for each image, each row a box or a polygon in fractions."""

import re

from yoloforge.data.formats import yolo_layout
from yoloforge.data.formats.parsing import MAX_FRACTION
from yoloforge.data.records import HELD_OUT, Dataset, Label, Record
from yoloforge.data.source.files import File
from yoloforge.data.source.index import SourceIndex

_ROW = re.compile(r'(?m)^[ \t"]*\w[\w.]*([ \t,;"]+[-+]?\.?\d[-+.\de]*){3,}[ \t,;"]*(#.*)?$')
_NUMBERS = re.compile(r"^\W*\d\S*$|\d[\s.,;]+[-.\dn].*[\dn][\s.,;]+[-.\dn]")
"""The pattern of a row that is meant as a label, and not as a title."""
_NO_OBJECTS = re.compile("backgrounds?|negatives?|empty")


def label_files(source: SourceIndex) -> list[File]:
    if not (source.is_whole or source.offered(".yaml", ".yml", ".data", ".names", ".txt")):
        return []
    files = [f for f in source.with_suffix(".txt") if not yolo_layout.is_name_list(f, source)]
    return files if any(map(_has_rows, list(filter(source.has_image_for, files)) or files)) else []


def _has_rows(file: File) -> bool:
    return bool(_ROW.search(file.sniff(4096)))


def read(source: SourceIndex, files: list[File]) -> Dataset:
    dataset = Dataset("yolo")
    config = yolo_layout.read_config(source)
    names = yolo_layout.read_names(config, source, dataset)
    width = 5 if "kpt_shape" in config.values else None  # keypoints follow the box in each row

    label_file: dict[File, File] = {}
    for file in files:
        if (image := source.image_of(file)) is None:
            if _has_rows(file):
                dataset.note("missing_image", file.name, "has no image; left out")
        elif label_file.setdefault(image, file) != file:
            dataset.fault(file, f"labels the same image as {label_file[image].name!r}; keep one")

    listed = yolo_layout.listed_splits(config, source, dataset)
    listed_splits = set(listed.values())  # a folder of any other split was forgotten, and is kept
    lost = [finding.file for finding in dataset.findings if finding.kind == "missing_folder"]
    labelled_folders = {image.folders for image in label_file}
    strays = []
    unlabelled_splits = set(HELD_OUT) - set(map(source.split, label_file))
    for image in source.images:
        rows = label_file.get(image)
        split = listed.get(image) or source.split(image) or (source.split(rows) if rows else None)
        if image not in listed and (
            (split or "train") in listed_splits or (lost and listed and not split)
        ):
            dataset.note("unlisted_image", image.name, "in none of the dataset's splits; left out")
            strays.append(image.name)
        elif rows:
            labels = _read_rows(rows, names, width, dataset)
            if not labels:
                message = "its label file is empty; kept as background"
                dataset.note("empty_label_file", image.name, message)
            dataset.records.append(
                Record(image.name, image.read, labels, rows.name, split, relative=True)
            )
        elif (
            image.folders in labelled_folders
            or image in listed
            or split in unlabelled_splits
            or any(map(_NO_OBJECTS.fullmatch, image.folders))
        ):
            dataset.note("missing_label_file", image.name, "has no label file; kept as background")
            dataset.records.append(Record(image.name, image.read, (), image.name, split))
        else:  # masks, previews, or images that nobody has labelled yet
            dataset.note("unlisted_image", image.name, "its folder has no labels; left out")
    if lost and strays:
        dataset.fault(lost[0], f"has no images, and {strays[0]!r} is in no split; fix that path")
    return dataset


def _read_rows(
    file: File, names: dict[int, str], width: int | None, dataset: Dataset
) -> tuple[Label, ...]:
    lines = (line.partition("#")[0] for line in file.text().splitlines())
    rows = [(n, row, fields) for n, row in enumerate(lines, 1) if (fields := _fields(row))]
    # Text above the first row of numbers is a heading. With no such row, it is a bad row.
    start = next((index for index, (_, row, _) in enumerate(rows) if _NUMBERS.search(row)), 0)
    for line, row, _ in rows[:start]:
        dataset.note("heading_row", file.name, f"line {line}, {row[:40]!r}, is no label; skipped")
    labels = []
    for line, _, fields in rows[start:]:
        label, causes = _label(fields[:width], names)
        if label:
            labels.append(label)
        for cause in causes:
            dataset.fault(f"{file}:{line}", cause)
    return tuple(labels)


def _fields(row: str) -> list[str]:
    """Split a row such as `0 0.5 ...`, `0;0,5;...`, `0, 0.5, ...`, `0,0.5,...` or `0,"0,5",...`."""
    if not ("," in row or ";" in row or '"' in row):
        return row.split()
    fields = [field.strip(',"') for field in re.split(r"[\s;]+", row)]
    if len(list(filter(None, fields))) < 5:  # too few fields, so commas must separate them
        fields = re.findall(r'"[^"]*"|[^\s;,"]+', row)
    return [field.strip('"').replace(",", ".") for field in fields if field.strip('"')]


def _label(fields: list[str], names: dict[int, str]) -> tuple[Label | None, list[str]]:
    """Return a row's label, or None and every reason why it is not one."""
    if len(fields) < 5 or len(fields) % 2 == 0:
        return None, [f"{len(fields)} values; write `class x y width height`, or a polygon"]
    try:
        number, *values = map(float, fields)
    except ValueError:
        return None, [f"{' '.join(fields)[:80]!r} is not a row of numbers"]
    causes = []
    if number not in names:
        causes.append(
            f"class {fields[0]} is outside 0..{max(names)}; "
            "add it to the class names or fix the label"
        )
    if not all(-MAX_FRACTION <= value <= MAX_FRACTION for value in values):
        causes.append("coordinates must be fractions of the image's sides, from 0 to 1")
    if causes:
        return None, causes
    if len(values) == 4:
        x, y, width, height = values
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    else:
        box = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    return Label(names[int(number)], box), causes
