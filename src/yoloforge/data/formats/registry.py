"""Recognises a dataset's format, and hands the dataset to that format's reader."""

from collections import Counter
from collections.abc import Iterable
from typing import Protocol

from yoloforge.config.schema import FormatName
from yoloforge.data.formats import coco, cvat, demo, label_studio, labelme, table, voc, yolo
from yoloforge.data.images import FORMAT_NAMES
from yoloforge.data.records import Dataset
from yoloforge.data.source.files import File
from yoloforge.data.source.index import SourceIndex
from yoloforge.errors import DatasetError


class Reader(Protocol):
    """The reader of one label format, which is a module of `yoloforge.data.formats`."""

    def label_files(self, source: SourceIndex) -> list[File]:
        """Return the files that hold labels in this format, or none if there are no such files."""

    def read(self, source: SourceIndex, files: list[File]) -> Dataset:
        """Return the records in these label files, with any findings and faults."""


READERS: dict[FormatName, Reader] = {
    "coco": coco,
    "yolo": yolo,
    "cvat": cvat,
    "voc": voc,
    "labelme": labelme,
    "label-studio": label_studio,
    "csv": table,
    "demo": demo,
}
"""The reader of each format.

Where several formats agree, the first is used, so those that keep ids and empty images come first.
"""


def readings(source: SourceIndex, format_name: FormatName | None = None) -> list[Dataset]:
    """Read the dataset in each format that it holds, or only in the one that is named."""
    names = [format_name] if format_name else list(READERS)
    found = {name: files for name in names if (files := READERS[name].label_files(source))}
    if not found:
        raise DatasetError(f"{source.path}: {_why_none(source, names)}")
    datasets = []
    for name, files in found.items():
        try:
            datasets.append(_read(source, name, files))
        except DatasetError as error:
            if len(found) == 1:
                raise
            raise disagreement(source.path, found, f"\n{error}") from None
    return datasets


def disagreement(source: object, formats: Iterable[str], detail: str) -> DatasetError:
    """Return the error for a dataset whose formats give different labels."""
    return DatasetError(
        f"{source}: holds labels as {' and '.join(formats)}, which disagree; choose with "
        f"--format (data.format), or give the label file in place of the folder.{detail}"
    )


def _read(source: SourceIndex, name: FormatName, files: list[File]) -> Dataset:
    """Read one format. Raise if it has faults, or if most of its images are missing."""
    dataset = READERS[name].read(source, files)
    missing = [finding.file for finding in dataset.findings if finding.kind == "missing_image"]
    if len(missing) > len(dataset.records):
        dataset.fault(
            missing[0],
            f"most images are missing, {len(missing):,} with this one; name their folder with "
            f"--images (data.images). They can be {FORMAT_NAMES}",
        )
    else:
        present = Counter(record.origin for record in dataset.records)
        for origin, count in dataset.missing.items():
            if count > max(present[origin], 1):
                remedy = "add them, or give another label file as the source"
                dataset.fault(origin, f"most of its images are missing ({count:,}); {remedy}")
    dataset.stop_on_faults(source.path)

    if name != "demo":
        known = {record.file for record in dataset.records}
        known |= {finding.file for finding in dataset.findings}
        for image in source.images:
            if image.name not in known:
                dataset.note("unlisted_image", image.name, "no label file mentions it; left out")
    return dataset


def _why_none(source: SourceIndex, names: list[FormatName]) -> str:
    """Return the likeliest reason why no labels were found, and what to do about it."""
    if "csv" in names and (tables := source.offered(*table.SUFFIXES)):
        return f"found no labels; if {tables[0].name} holds them, {table.NEEDS}"
    if "yolo" in names and any(map(source.has_image_for, source.with_suffix(".txt"))):
        return "no label file has a row of `class x y width height`; label some objects"
    if archives := source.with_suffix(".zip"):
        return f"found no labels; if {archives[0]} holds them, give that archive itself"
    *others, last = (name for name in names if name != "demo" or len(names) == 1)
    wanted = f"{', '.join(others)} or {last}" if others else last
    return f"found no labels as {wanted}; give the folder or the zip archive that holds them"
