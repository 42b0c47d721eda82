"""Puts each image's boxes in its alike pixels, and repairs those that are harmlessly wrong."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from yoloforge.data.audit.scan import ImageInfo
from yoloforge.data.records import SPLITS, CheckedImage, Dataset, Finding, Label, Record
from yoloforge.structures.box_formats import Box, Size

SMALL_PX = 4
"""A box narrower than this in the input is under half a cell of the finest grid."""

_QUIET_OVERHANG_PX = 1.0
"""Rounding leaves boxes this far outside their image, which is worth no finding."""
_FAR_OUTSIDE = 0.05
"""A box that overhangs by more than this share of the image may have been misread."""
_ENOUGH_CASES = 4
"""Up to this many findings of one kind may be accidents, however small the split."""
_SAME_PLACE = 0.02
"""Two boxes coincide if no side is further apart than this share of their size."""


def checked_images(dataset: Dataset, infos: Mapping[str, ImageInfo | str]) -> list[CheckedImage]:
    """Return the dataset's readable images, with repaired boxes.

    `infos` has what the scan found for each file, or why it could not read it.
    """
    images = []
    for record in _without_repeats(dataset):
        info = infos[record.file]
        if isinstance(info, str):
            dataset.note("unreadable_image", record.file, f"{info}; {left_out(record.labels)}")
        elif (labels := _as_displayed(record, info, dataset)) is not None:
            valid = tuple(_repaired(labels, info.size, record.file, dataset))
            images.append(
                CheckedImage(
                    record.file,
                    record.read,
                    record.split or "train",
                    record.id,
                    info.size,
                    info.sha256,
                    info.length,
                    info.signature,
                    valid,
                )
            )
    _find_misreading(images, dataset)
    return images


def left_out(labels: tuple[Label, ...]) -> str:
    """Return the end of a finding's message, for an image that is dropped with these labels."""
    return f"left out, with its {len(labels)} box{'' if len(labels) == 1 else 'es'}"


def _without_repeats(dataset: Dataset) -> list[Record]:
    """Return one record of each image. Where splits share one, the held-out split keeps it."""
    kept: dict[str, Record] = {}
    for record in sorted(dataset.records, key=lambda r: -SPLITS.index(r.split or "train")):
        first = kept.setdefault(record.file, record)
        if first is record:
            continue
        both = " and ".join(sorted({repr(first.origin), repr(record.origin)}))
        if sorted(x[:3] for x in first.labels) == sorted(x[:3] for x in record.labels):
            message = f"listed twice, in {both}; kept once, in {first.split or 'the dataset'}"
            dataset.note("repeated_image", record.file, message)
        else:
            remedy = "keep one" if first.origin == record.origin else "give one file as the source"
            dataset.fault(record.file, f"listed twice with different labels, in {both}; {remedy}")
    return sorted(kept.values(), key=lambda record: record.file)


def _as_displayed(record: Record, info: ImageInfo, dataset: Dataset) -> list[Label] | None:
    """Return the labels in pixels of the displayed image, or None if they are for another shape.

    The size that the labels declare says whether they were drawn on a rotated or resized image.
    """
    size = info.size
    orientation = info.orientation
    labels = list(record.labels)
    declared = record.size or size
    if record.relative:
        labels = _scaled(labels, *declared)
    elif fractions := [x for x in labels if max(x.box) <= 1 and any(v % 1 > 0 for v in x.box)]:
        cause = f"{str(fractions[0])!r} looks like fractions of the image; give it in pixels"
        dataset.fault(f"{record.origin}: {record.file}", cause)

    swaps_sides = orientation > 4 and size[0] != size[1]
    if orientation != 1 and labels and not (swaps_sides and record.size):
        message = f"EXIF orientation {orientation}; its boxes are taken to fit it as displayed"
        dataset.note("ambiguous_rotation", record.file, message)
    if swaps_sides and (declared[0] > declared[1]) != (size[0] > size[1]):
        message = "labelled as stored, before its EXIF rotation; boxes rotated to match"
        dataset.note("rotated_labels", record.file, message)
        labels = [x._replace(box=_rotated(x.box, declared, orientation)) for x in labels]
        declared = declared[::-1]
    if declared == size:
        return labels
    mismatch = f"is {size[0]}x{size[1]}, but its labels say {declared[0]}x{declared[1]}"
    if not math.isclose(declared[0] * size[1], declared[1] * size[0], rel_tol=0.02):
        dataset.note("wrong_size", record.file, f"{mismatch}; {left_out(record.labels)}")
        return None
    dataset.note("resized_image", record.file, f"{mismatch}; boxes scaled to match")
    return _scaled(labels, size[0] / declared[0], size[1] / declared[1])


def _scaled(labels: list[Label], across: float, down: float) -> list[Label]:
    return [
        Label(name, (x1 * across, y1 * down, x2 * across, y2 * down), crowd)
        for name, (x1, y1, x2, y2), crowd, _ in labels
    ]


def _rotated(box: Box, stored: Size, orientation: int) -> Box:
    """Map a box from the stored image to the displayed one.

    EXIF orientations 5 to 8 swap the axes, and then mirror neither, x, both or y.
    """
    y1, x1, y2, x2 = box
    height, width = stored
    if orientation in (6, 7):
        x1, x2 = width - x2, width - x1
    if orientation in (7, 8):
        y1, y2 = height - y2, height - y1
    return x1, y1, x2, y2


def _repaired(labels: list[Label], size: Size, file: str, dataset: Dataset) -> Iterator[Label]:
    """Yield the labels with their corners ordered and clipped, but not those with no area."""
    width, height = size
    for label in labels:
        x1, y1, x2, y2 = label.box
        overhang = 0.0
        if not (0 <= x1 < x2 <= width and 0 <= y1 < y2 <= height):
            ordered = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
            if ordered != label.box:
                message = f"{label} has its corners swapped; swapped back"
                dataset.note("inverted_box", file, message, ordered)
            x1, y1, x2, y2 = (min(max(v, 0.0), s) for v, s in zip(ordered, size * 2, strict=True))
            overhang = max(-ordered[0], -ordered[1], ordered[2] - width, ordered[3] - height)
        box = round(x1, 3), round(y1, 3), round(x2, 3), round(y2, 3)
        if box[0] == box[2] or box[1] == box[3]:
            dataset.note("empty_box", file, f"{label} has no area in the image; removed", box)
            continue
        if overhang > _QUIET_OVERHANG_PX:
            kind = "outside_box" if overhang > _FAR_OUTSIDE * max(size) else "clipped_box"
            message = f"{label} overhangs the image by {overhang:.0f} px; clipped"
            dataset.note(kind, file, message, box)
        yield Label(label.name, box, label.crowd, label.area)


def _find_misreading(images: list[CheckedImage], dataset: Dataset) -> None:
    """Record a fault for each kind of finding that is the rule in a split.

    One such finding is an accident, but many mean that the labels were misread.
    """
    split_of = {record.file: record.split or "train" for record in dataset.records}
    findings = defaultdict(list)
    readable = Counter[str]()
    boxes = Counter[str]()
    for finding in dataset.findings:
        findings[finding.kind, split_of.get(finding.file, "")].append(finding)
    for image in images:
        readable[image.split] += 1
        boxes[image.split] += len(image.labels)
    order = "check the order and the units of the coordinates"
    few = _ENOUGH_CASES if boxes.total() else 0
    for (kind, split), alike in findings.items():
        limit, remedy = {
            "unreadable_image": (readable[split], "fetch the images again"),
            "wrong_size": (readable[split], "use the images that were labelled"),
            "empty_box": (boxes[split], order),
            "inverted_box": (boxes[split] / 2, order),
            "outside_box": (boxes[split] / 2, order),
        }.get(kind, (math.inf, ""))
        if len(alike) > max(limit, few):
            what = alike[0].message.rpartition(";")[0]
            dataset.fault(
                alike[0].file, f"{what}. That is the rule in {split} ({len(alike):,}); {remedy}"
            )


def drop_repeated_boxes(images: Iterable[CheckedImage], dataset: Dataset) -> None:
    """Drop the boxes that an image has twice, and report those that have two classes.

    Call it once the classes have their final names.
    """
    for image in images:
        kept: dict[object, Label] = {}
        for label in image.labels:
            if kept.setdefault(label[:3], label) is not label:
                message = f"{label} is there twice; kept once"
                dataset.note("repeated_box", image.file, message, label.box)
        image.labels = tuple(kept.values())
        for first, second in _coinciding(image.labels):
            if first.name != second.name:
                message = f"{first} is also labelled {second.name}; both kept"
                dataset.note("two_classes", image.file, message, first.box)


def _coinciding(labels: tuple[Label, ...]) -> Iterator[tuple[Label, Label]]:
    """Yield each box with the first that coincides with it, of those just to its right."""
    ordered = sorted(labels, key=lambda label: label.box)
    for index, first in enumerate(ordered):
        x1, y1, x2, y2 = first.box
        across = _SAME_PLACE * (x2 - x1)
        down = _SAME_PLACE * (y2 - y1)
        for later in range(index + 1, len(ordered)):
            a1, b1, a2, b2 = ordered[later].box
            if a1 - x1 > across:
                break
            if abs(a2 - x2) <= across and max(abs(b1 - y1), abs(b2 - y2)) <= down:
                yield first, ordered[later]
                break


def narrow_side(box: Box, size: Size, resolution: int) -> float:
    """Return a box's shorter side, in pixels of the model's input."""
    return min(box[2] - box[0], box[3] - box[1]) * resolution / max(size)


def small_boxes(images: Iterable[CheckedImage], resolution: int) -> Iterator[Finding]:
    """Yield a finding for each image that has objects too small for this resolution."""
    for image in images:
        objects = (label for label in image.labels if not label.crowd)
        small = [x for x in objects if narrow_side(x.box, image.size, resolution) < SMALL_PX]
        if small:
            which = f"{small[0]} and {len(small) - 1} more are" if small[1:] else f"{small[0]} is"
            message = (
                f"{which} under {SMALL_PX} px across at a resolution of {resolution}; "
                "kept, but only a higher model.resolution will find such objects"
            )
            yield Finding("small_box", image.file, message, small[0].box)
