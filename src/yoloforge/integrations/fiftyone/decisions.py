"""What the user has decided in FiftyOne, as fixes.

Each label, and each sample, remembers what was ingested. A decision is any difference from that.
"""

import json

import fiftyone as fo

from yoloforge.data.fixes import HASH_DIGITS, Fix, gap_px
from yoloforge.data.records import Label, class_name

ACCEPT, DROP = "accept", "drop"

_UNMOVED_PX = 0.05


def key_of(label: Label) -> str:
    """Return a label as text, by which a box remembers the ingested label that it came from."""
    return json.dumps([label.name, *map(float, label.box)])


def label_at(key: str) -> Label:
    """Return the label that a key stands for."""
    name, x1, y1, x2, y2 = json.loads(key)
    return Label(name, (x1, y1, x2, y2))


def label_of(box: fo.Detection, sample: fo.Sample) -> Label:
    """Return a box as it stands now, in pixels. For a suspect, return the label it proposes."""
    name = getattr(box, "proposed", None) or (box.label or "").strip() or "object"
    x, y, width, height = box.bounding_box
    sides = (sample.metadata.width, sample.metadata.height) * 2
    x1, y1, x2, y2 = (
        round(min(max(share, 0.0), 1.0) * side, 2)
        for share, side in zip((x, y, x + width, y + height), sides, strict=True)
    )
    return Label(class_name(name), (x1, y1, x2, y2))


def is_unmoved(label: Label, ingested: Label) -> bool:
    return gap_px(label, ingested) <= _UNMOVED_PX


def is_as_ingested(label: Label | None, key: str) -> bool:
    """Return whether a label still has the class and the box of the ingested one."""
    ingested = label_at(key)
    return label is not None and label.name == ingested.name and is_unmoved(label, ingested)


def tags_of(thing: fo.Sample | fo.Detection) -> set[str]:
    """Return the tags in lower case, since users type them in any."""
    return {tag.strip().lower() for tag in thing.tags}


def boxes_in(sample: fo.Sample, field: str) -> list[fo.Detection]:
    return list(sample[field].detections) if sample[field] else []


def accepted(sample: fo.Sample) -> list[fo.Detection]:
    """Return the suspects that are tagged `accept`, or whose doubted label is."""
    tagged = [box for box in boxes_in(sample, "labels") if ACCEPT in tags_of(box)]
    keys = {getattr(box, "ingested", None) for box in tagged} - {None}
    suspects = boxes_in(sample, "suspects")
    return [box for box in suspects if ACCEPT in tags_of(box) or box.ingested in keys]


def keyed_labels(sample: fo.Sample) -> list[tuple[fo.Detection, str | None]]:
    """Return each box with the key of the label that it came from, or None if the user drew it.

    A box that was duplicated in the app counts as drawn.
    """
    boxes = boxes_in(sample, "labels")
    first = {getattr(box, "ingested", None): box.id for box in reversed(boxes)}
    keys = {first[key]: key for key in sample.ingested or [] if key in first}
    return [(box, keys.get(box.id)) for box in boxes]


def decisions(sample: fo.Sample) -> list[Fix]:
    """Return the fixes for one image. An edit by hand wins over a proposal for the same label."""
    image = Fix(sample.file, sample.sha256[:HASH_DIGITS])
    if DROP in tags_of(sample):
        return [image]
    now: dict[str, Label | None] = dict.fromkeys(sample.ingested)
    added = []
    for box, key in keyed_labels(sample):
        label = None if DROP in tags_of(box) else label_of(box, sample)
        if key:
            now[key] = label
        elif label:
            added.append(label)
    for suspect in accepted(sample):
        proposed = None if suspect.kind == "spurious" else label_of(suspect, sample)
        key = suspect.ingested
        if key in now and is_as_ingested(now[key], key):
            now[key] = proposed
        elif proposed and not key:
            added.append(proposed)
    changes = [
        image._replace(was=label_at(key), now=label)
        for key, label in now.items()
        if not is_as_ingested(label, key)
    ]
    return changes + [image._replace(now=label) for label in dict.fromkeys(added)]
