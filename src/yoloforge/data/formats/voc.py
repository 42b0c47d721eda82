"""Pascal VOC: an XML file for each image, and splits in ImageSets/Main or in folder names."""

from collections import defaultdict
from xml.etree.ElementTree import Element

from yoloforge.data.formats.parsing import (
    declared_size,
    has_root,
    is_set,
    parse_number,
    parse_xml,
    rotated_box_bounds,
)
from yoloforge.data.records import SPLITS, Dataset, Label, Record, class_name
from yoloforge.data.source.files import File
from yoloforge.data.source.index import SourceIndex, stem_and_suffix, written_parts
from yoloforge.data.source.split_names import split_called

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def label_files(source: SourceIndex) -> list[File]:
    files = source.offered(".xml")
    return files if any(has_root(file, "annotation") for file in files) else []


def read(source: SourceIndex, files: list[File]) -> Dataset:
    dataset = Dataset("voc")
    listed = _listed_splits(source, dataset)
    listed_splits = set(listed.values())
    for file in files:
        with dataset.faults_at(file):
            root = parse_xml(file)
            if root.tag != "annotation":
                dataset.note("other_file", file.name, "not a VOC annotation; not read")
                continue
            labels = tuple(map(_label, root.findall("object")))
            size = declared_size(_text(root, "size/width"), _text(root, "size/height"))
            if not (image := source.image_of(file, _text(root, "filename"))):
                dataset.note("missing_image", file.name, "has no image; left out")
                continue
            split = listed.get(file) or source.split(file) or source.split(image)
            if "train" in listed_splits and split is None:
                dataset.note("unlisted_image", image.name, "in no list of ImageSets; left out")
                continue
            dataset.records.append(Record(image.name, image.read, labels, file.name, split, size))
    return dataset


def _text(element: Element, tag: str) -> str:
    return element.findtext(tag, "").strip()


def _label(element: Element) -> Label:
    x1, y1, x2, y2 = (parse_number(_text(element, f"bndbox/{tag}"), f"<{tag}>") for tag in _CORNERS)
    name = class_name(_text(element, "name"))
    difficult = is_set(_text(element, "difficult"))
    degrees = _text(element, "attributes/attribute[name='rotation']/value")  # as CVAT exports it
    return Label(
        name,
        rotated_box_bounds((x1, y1, x2, y2), parse_number(degrees or 0, "rotation")),
        difficult,
    )


def _listed_splits(source: SourceIndex, dataset: Dataset) -> dict[File, str]:
    """Return the split of each XML file that a list names. The held-out list wins an overlap."""
    lists = [file for file in source.with_suffix(".txt") if split_called(file.stem)]
    lists = [file for file in lists if "main" in file.folders] or lists  # not Segmentation/
    by_tail = defaultdict(list)
    for file in source.with_suffix(".xml"):
        for depth in range(len(file.folders) + 1):
            by_tail[file.stem, *file.folders[:depth]].append(file)

    listed: dict[File, str] = {}
    for split, file in ((s, f) for s in SPLITS for f in lists if split_called(f.stem) == s):
        for line in filter(written_parts, file.text().splitlines()):
            name, *folders = reversed(written_parts(line))
            stem = stem_and_suffix(name.removesuffix(".xml"))[0]
            tails = ((stem, *folders[:depth]) for depth in range(len(folders), -1, -1))
            if found := next((by_tail[tail] for tail in tails if tail in by_tail), None):
                listed |= dict.fromkeys(found, split)
            else:
                message = f"listed in {file.name}, but has no XML file; left out"
                dataset.note("missing_label_file", line.strip(), message)
    return listed
