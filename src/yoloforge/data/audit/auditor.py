"""Checks a dataset against its images, repairs harmless faults, and reports all that it did."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from yoloforge.config.schema import DataParams
from yoloforge.data import classes
from yoloforge.data.audit import repair
from yoloforge.data.audit.label_comparison import same_labels
from yoloforge.data.audit.scan import ImageScanner
from yoloforge.data.classes import Changes
from yoloforge.data.fixes import Fix, apply_fixes
from yoloforge.data.formats.registry import disagreement, readings
from yoloforge.data.records import HELD_OUT, CheckedImage, Dataset, Finding, Splits
from yoloforge.data.source.index import SourceIndex
from yoloforge.data.splits import all_in_test, split

FORMAT = 1


@dataclass(frozen=True)
class Audit:
    """A dataset after its audit: its classes, its repaired splits, and what was found."""

    format: str
    classes: dict[str, int]
    """The id of each class that a model learns, in order of id."""
    test_only_classes: dict[str, int]
    """The id of each class that only test has, apart so that no test label changes training."""
    splits: Splits
    findings: list[Finding]
    fixes: Mapping[str, int]
    """The number of the user's fixes that changed each split."""
    changes: Changes
    """The user's `data.classes`."""

    def at(self, resolution: int) -> Self:
        """Return the audit with findings for the boxes that are too small at this resolution."""
        small = repair.small_boxes(_all_images(self.splits), resolution)
        return replace(self, findings=[*self.findings, *small])

    def summary(self) -> dict[str, Any]:
        """Return the document that audit.json holds."""
        return {
            "yoloforge_format": FORMAT,
            "format": self.format,
            "classes": [*self.classes, *self.test_only_classes],
            "splits": {
                name: {"images": len(images), "boxes": sum(len(i.labels) for i in images)}
                for name, images in self.splits.items()
            },
            "findings": [
                {key: value for key, value in finding._asdict().items() if value is not None}
                for finding in self.findings
            ],
        }


def audit(data: DataParams, cache: Path | None = None, fixes: Sequence[Fix] = ()) -> Audit:
    """Read, check, repair and split a dataset, and apply the user's class changes and fixes.

    With a `cache` folder, an image that an earlier audit decoded is not decoded again.
    """
    scanner = ImageScanner(cache)
    try:
        dataset, images = _agreed_reading(
            readings(SourceIndex.of(data), data.format), data.source, scanner
        )
        splits = split(images, data.group, scanner, dataset)
    finally:
        scanner.save()
    classes.settle_names(splits, data.classes or {}, dataset)
    repair.drop_repeated_boxes(_all_images(splits), dataset)
    fixed = apply_fixes(fixes, splits, dataset)
    if not dataset.faults and all(x.crowd for image in splits["train"] for x in image.labels):
        dataset.fault("train", "the split has no boxes to learn from; add labelled images")
    dataset.stop_on_faults(data.source)

    learnt, test_only = classes.class_ids(splits, dataset)
    classes.note_balance(splits, [*learnt, *test_only], dataset)
    for name in HELD_OUT:
        if splits[name] and not any(image.labels for image in splits[name]):
            dataset.note("unlabelled_split", name, "its images have no boxes; it will have no AP")
    return Audit(
        dataset.format, learnt, test_only, splits, dataset.findings, fixed, dataset.changes
    )


def audit_for_scoring(data: DataParams, learnt: Sequence[str]) -> Audit:
    """Audit a dataset with every image in test, and only the classes that a model has `learnt`."""
    scanner = ImageScanner(None)
    dataset, images = _agreed_reading(
        readings(SourceIndex.of(data), data.format), data.source, scanner
    )
    splits = all_in_test(images, scanner, dataset)
    classes.settle_names(splits, data.classes or {}, dataset)
    classes.keep_learnt(splits["test"], learnt, dataset)
    repair.drop_repeated_boxes(_all_images(splits), dataset)
    dataset.stop_on_faults(data.source)
    ids = {name: number for number, name in enumerate(learnt, 1)}
    return Audit(dataset.format, ids, {}, splits, dataset.findings, {}, dataset.changes)


def _all_images(splits: Splits) -> Iterator[CheckedImage]:
    return (image for images in splits.values() for image in images)


def _agreed_reading(
    datasets: list[Dataset], source: str, scanner: ImageScanner
) -> tuple[Dataset, list[CheckedImage]]:
    """Return the first format's reading. Raise unless the others give the same boxes and splits."""
    records = {record.file: record for dataset in datasets for record in dataset.records}
    infos = dict(zip(records, scanner.scan(list(records.values())), strict=True))
    first, *others = datasets
    images = repair.checked_images(first, infos)
    labelled = {image.file: image for image in images if image.labels}
    for other in others:
        other_labelled = {i.file: i for i in repair.checked_images(other, infos) if i.labels}
        for file in sorted(labelled.keys() | other_labelled.keys()):
            if how := _difference(labelled.get(file), other_labelled.get(file)):
                detail = f" For one, {first.format} and {other.format} {how} {file}."
                raise disagreement(source, [dataset.format for dataset in datasets], detail)
        message = f"the {other.format} labels agree with the {first.format} labels, which are used"
        first.note("other_format", other.records[0].origin if other.records else "", message)
    first.records.clear()  # frees 200 MB at 100,000 images
    return first, images


def _difference(first: CheckedImage | None, second: CheckedImage | None) -> str | None:
    """Return how two readings of one image differ, as part of a sentence, or None."""
    if not (first and second):
        return "do not both label"
    if first.split != second.split:
        return "give different splits to"
    return None if same_labels(first, second) else "give different boxes to"
