"""Recognising a dataset's format, and handing it to that format's reader."""

from pathlib import Path
from typing import Protocol

from yoloforge.config import FormatName
from yoloforge.data.folder import Folder
from yoloforge.data.formats import coco, demo, voc, yolo
from yoloforge.data.records import Dataset
from yoloforge.errors import DatasetError


class Reader(Protocol):
    """A module of `yoloforge.data.formats`."""

    def label_files(self, folder: Folder) -> list[Path]:
        """The files that hold labels in this format, or none if the dataset is in another."""

    def read(self, folder: Folder, files: list[Path]) -> Dataset: ...


READERS: dict[FormatName, Reader] = {"coco": coco, "yolo": yolo, "voc": voc, "demo": demo}


def read_dataset(folder: Folder, format_name: FormatName | None = None) -> Dataset:
    """The dataset as its files give it. No image is opened yet."""
    name, files = _recognise(folder, format_name)
    dataset = READERS[name].read(folder, files)

    missing = [finding.file for finding in dataset.findings if finding.kind == "missing_image"]
    if len(missing) > len(dataset.records):
        dataset.faults.append(
            f"most images are missing ({len(missing)}, such as for {missing[0]}); "
            "name their folder with --images (data.images)"
        )
    dataset.stop_on_faults(folder.source)

    if name != "demo":
        known = {record.file for record in dataset.records} | {f.file for f in dataset.findings}
        for file in map(folder.name, folder.images):
            if file not in known:
                dataset.note("unlisted_image", file, "no label file mentions it; left out")
    return dataset


def _recognise(folder: Folder, format_name: FormatName | None) -> tuple[FormatName, list[Path]]:
    names = [format_name] if format_name else list(READERS)
    found = [(name, files) for name in names if (files := READERS[name].label_files(folder))]
    if not found:
        wanted = f"{format_name} labels" if format_name else "COCO JSON, YOLO text or VOC XML"
        raise DatasetError(f"{folder.source}: found no {wanted}; give the folder of the labels")
    if len(found) > 1:
        formats = " and ".join(f"{name} ({folder.name(files[0])})" for name, files in found)
        raise DatasetError(
            f"{folder.source}: holds labels as {formats}; choose with --format (data.format)"
        )
    return found[0]
