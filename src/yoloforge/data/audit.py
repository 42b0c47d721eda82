"""Checks a dataset against its images, mends harmless faults, and reports all that it did."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from yoloforge import console
from yoloforge.config import FormatName
from yoloforge.data.folder import Folder
from yoloforge.data.images import UnreadableImageError, probe
from yoloforge.data.reading import read_dataset
from yoloforge.data.records import SPLITS, Box, Dataset, Finding, Label, Record
from yoloforge.data.splits import MADE_SHARES, made_split

_QUIET_OVERHANG_PX = 1.0
"""Rounding leaves boxes this far outside their image, which is worth no finding."""


@dataclass(frozen=True, slots=True)
class Checked:
    """An image that decodes, with sound boxes in pixels of the image as displayed."""

    record: Record
    size: tuple[int, int]
    sha256: str
    labels: tuple[Label, ...]


@dataclass(frozen=True)
class Audit:
    format: str
    classes: dict[str, int]
    """The id of each class that a model learns, in order of id."""
    test_only_classes: dict[str, int]
    """Kept apart, so that no edit of a test label can change what is trained."""
    splits: dict[str, list[Checked]]
    findings: list[Finding]

    def summary(self) -> dict[str, Any]:
        return {
            "format": self.format,
            "classes": [*self.classes, *self.test_only_classes],
            "splits": {
                name: {"images": len(images), "boxes": sum(len(i.labels) for i in images)}
                for name, images in self.splits.items()
            },
            "findings": [asdict(finding) for finding in self.findings],
        }


def audit(source: Path, images: Path | None = None, format_name: FormatName | None = None) -> Audit:
    dataset = read_dataset(Folder(source, images), format_name)
    checked = list(_check_images(_without_repeats(dataset), dataset))
    splits = _split(checked, dataset)
    _stop_on_misreading(splits, dataset)
    dataset.stop_on_faults(source)

    def with_named(known: dict[str, int], images: list[Checked]) -> dict[str, int]:
        named = sorted({label.name for image in images for label in image.labels} - set(known))
        return {name: n for n, name in enumerate(named, max(known.values(), default=0) + 1)}

    classes = dict(sorted(dataset.classes.items(), key=lambda pair: pair[1]))
    classes |= with_named(classes, splits["train"] + splits["val"])
    test_only = with_named(classes, splits["test"])
    for name in test_only:
        dataset.note("test_only_class", "test", f"class {name!r} is only in test; it will score 0")
    return Audit(dataset.format, classes, test_only, splits, dataset.findings)


def _without_repeats(dataset: Dataset) -> list[Record]:
    """Keeps one record of each image. Where splits share one, the held-out split keeps it."""
    kept: dict[str, Record] = {}
    for record in sorted(dataset.records, key=lambda r: -SPLITS.index(r.split or "train")):
        first = kept.setdefault(record.file, record)
        if first is record:
            continue
        if first.labels == record.labels:
            message = f"listed twice; kept once, in {first.split or 'the dataset'}"
            dataset.note("repeated_image", record.file, message)
        else:
            dataset.faults.append(f"{record.file}: listed twice with different labels; keep one")
    return sorted(kept.values(), key=lambda record: record.file)


def _check_images(records: list[Record], dataset: Dataset) -> Iterator[Checked]:
    def examine(record: Record) -> tuple[tuple[int, int], int, str] | Exception:
        try:
            encoded = record.encoded()
            return *probe(encoded), hashlib.sha256(encoded).hexdigest()
        except (UnreadableImageError, OSError) as error:
            return error

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = console.track(pool.map(examine, records), "Checking images", len(records))
        for record, result in zip(records, results, strict=True):
            if isinstance(result, Exception):
                message = f"{result}; left out, with its {len(record.labels)} boxes"
                dataset.note("unreadable_image", record.file, message)
                continue
            size, orientation, sha256 = result
            labels = _as_displayed(record, size, orientation, dataset)
            if labels is not None:
                yield Checked(record, size, sha256, _mended(labels, size, record.file, dataset))


def _as_displayed(
    record: Record, size: tuple[int, int], orientation: int, dataset: Dataset
) -> list[Label] | None:
    """The labels in pixels of the displayed image. The declared size says what they refer to."""
    declared, labels = record.size or size, list(record.labels)
    turned = orientation > 4 and size[0] != size[1]
    if orientation != 1 and labels and not (turned and record.size):
        message = f"EXIF orientation {orientation}; its boxes are taken to fit it as displayed"
        dataset.note("ambiguous_rotation", record.file, message)
    if turned and (declared[0] > declared[1]) != (size[0] > size[1]):
        message = "labelled as stored, before its EXIF rotation; boxes rotated to match"
        dataset.note("rotated_labels", record.file, message)
        labels = [replace(x, box=_rotated(x.box, declared, orientation)) for x in labels]
        declared = declared[::-1]

    if declared != size:
        mismatch = f"is {size[0]}x{size[1]}, but its labels say {declared[0]}x{declared[1]}"
        if not math.isclose(declared[0] * size[1], declared[1] * size[0], rel_tol=0.02):
            dataset.note("wrong_size", record.file, f"{mismatch}; left out")
            return None
        dataset.note("resized_image", record.file, f"{mismatch}; boxes scaled to match")
    elif not record.relative:
        return labels
    across, down = size if record.relative else (size[0] / declared[0], size[1] / declared[1])
    return [
        replace(label, box=(x1 * across, y1 * down, x2 * across, y2 * down), area=None)
        for label in labels
        for x1, y1, x2, y2 in [label.box]
    ]


def _rotated(box: Box, stored: tuple[int, int], orientation: int) -> Box:
    """Orientations 5 to 8 swap the axes, and then mirror neither, x, both or y."""
    y1, x1, y2, x2 = box
    height, width = stored
    if orientation in (6, 7):
        x1, x2 = width - x2, width - x1
    if orientation in (7, 8):
        y1, y2 = height - y2, height - y1
    return x1, y1, x2, y2


def _mended(
    labels: list[Label], size: tuple[int, int], file: str, dataset: Dataset
) -> tuple[Label, ...]:
    kept: dict[Label, None] = {}
    for label in labels:
        x1, y1, x2, y2 = label.box
        which = f"the {label.name} box ({x1:g}, {y1:g}, {x2:g}, {y2:g})"
        if not all(map(math.isfinite, label.box)):
            dataset.faults.append(f"{file}: {which} is not made of numbers")
            continue
        if x1 > x2 or y1 > y2:
            dataset.note("inverted_box", file, f"{which} has its corners swapped; swapped back")
        ordered = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
        inside = [min(max(v, 0), side) for v, side in zip(ordered, size * 2, strict=True)]
        x1, y1, x2, y2 = (round(value, 3) for value in inside)
        mended = replace(label, box=(x1, y1, x2, y2))
        if x1 == x2 or y1 == y2:
            dataset.note("empty_box", file, f"{which} has no area in the image; removed")
        elif mended in kept:
            dataset.note("repeated_box", file, f"{which} is there twice; kept once")
        else:
            if max(abs(a - b) for a, b in zip(ordered, inside, strict=True)) > _QUIET_OVERHANG_PX:
                dataset.note("clipped_box", file, f"{which} overhangs the image; clipped")
            kept[mended] = None
    return tuple(kept)


def _split(images: list[Checked], dataset: Dataset) -> dict[str, list[Checked]]:
    """Given splits stay as they are, but for train, from which missing ones are taken."""
    given = {image.record.split or "train" for image in images}
    if given == set(MADE_SHARES):
        dataset.faults.append("there are val and test images but none to train on; add train")
    elif given and "train" not in given:  # such as instances_val2017.json alone
        dataset.note("made_split", "train", f"every image is in {given.pop()}; they are split anew")
    missing = set(MADE_SHARES) - given
    splits: dict[str, list[Checked]] = {name: [] for name in SPLITS}
    for image in images:
        split = image.record.split
        is_held_out = split in given - {"train"}
        splits[split if split and is_held_out else made_split(image.sha256, missing)].append(image)
    for name in sorted(missing, reverse=True):
        outcome = (
            f"made from {len(splits[name])} images that would otherwise train"
            if splits[name]
            else "there are too few images to make one, so it will have no scores"
        )
        dataset.note("made_split", name, f"found no {name} split to keep; {outcome}")
    for name in sorted(given & set(MADE_SHARES)):
        if not any(image.labels for image in splits[name]):
            dataset.note("unlabelled_split", name, "its images have no boxes; it will have no AP")
    return splits


def _stop_on_misreading(splits: dict[str, list[Checked]], dataset: Dataset) -> None:
    """One such fault is an accident. As the rule, it means that the dataset was misread."""
    found = Counter(finding.kind for finding in dataset.findings)
    images = [image for split in splits.values() for image in split]
    boxes = [label.box for image in images for label in image.labels]
    for kind, sound in (
        ("unreadable_image", images),
        ("wrong_size", images),
        ("empty_box", boxes),
    ):
        if found[kind] > len(sound):
            first = next(finding for finding in dataset.findings if finding.kind == kind)
            what = f"{found[kind]} cases of {kind.replace('_', ' ')}"
            dataset.faults.append(f"{what}, such as {first.file}: {first.message}")
    if boxes and max(map(max, boxes)) <= 1:
        dataset.faults.append("every box is within one pixel; give coordinates in pixels")
    if not dataset.faults and not any(not x.crowd for i in splits["train"] for x in i.labels):
        dataset.faults.append("the train split has no boxes to learn from; add labelled images")
