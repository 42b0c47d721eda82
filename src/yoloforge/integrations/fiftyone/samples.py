"""The refresh of a sample from the dataset and the last run, which keeps the user's work on it.

A tagged box that a new run would replace moves to the field `earlier`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import fiftyone as fo
from pycocotools import mask

from yoloforge.data.fixes import Fix, same_label
from yoloforge.data.records import Label
from yoloforge.evaluation.errors_document import COUNT_KEYS, JudgedImage, Suspect, error_count
from yoloforge.evaluation.matching import MATCH_IOU
from yoloforge.integrations.fiftyone.decisions import (
    ACCEPT,
    DROP,
    accepted,
    boxes_in,
    is_as_ingested,
    is_unmoved,
    key_of,
    keyed_labels,
    label_at,
    label_of,
    tags_of,
)
from yoloforge.integrations.fiftyone.label_matching import after_fixes, match_labels

_JUDGEMENTS = ("verdict", "cause", "iou")


class ImageState(NamedTuple):
    """What the project now knows of an image."""

    labels: Sequence[Label]
    judged: JudgedImage | None = None
    suspects: Sequence[Suspect] = ()
    fixes: Sequence[Fix] = ()


def refresh(sample: fo.Sample, state: ImageState) -> None:
    """Bring a sample's boxes and counts up to date with `state`, and keep its tags and edits."""
    for suspect in accepted(sample):
        if ACCEPT not in tags_of(suspect):
            suspect.tags = [*suspect.tags, ACCEPT]
    drawn = {box.id: label_of(box, sample) for box, key in keyed_labels(sample) if not key}
    matched = match_labels(sample.ingested or [], drawn, state.labels, state.fixes)
    labels, retired = _merged_labels(sample, state, matched)
    suspects, settled = _merged_suspects(sample, state, matched)
    retired += settled + [box for box in boxes_in(sample, "detections") if box.tags]

    judged = state.judged
    verdicts: dict[str, Mapping[str, Any]] = {
        key_of(Label(box["label"], box["box"])): box for box in (judged["labels"] if judged else [])
    }
    doubts = {suspect.ingested: suspect.confidence for suspect in suspects if suspect.ingested}
    for box in labels:
        # An `accept` on a label has just been copied to its suspect.
        box.tags = [tag for tag in box.tags if tag.strip().lower() != ACCEPT]
        box["suspect"] = doubts.get(box.ingested)
        for name in _JUDGEMENTS:
            box[name] = verdicts.get(box.ingested, {}).get(name)
    detections = [
        _box(
            Label(pred["label"], pred["box"]),
            sample,
            confidence=pred["score"],
            **{name: pred.get(name) for name in _JUDGEMENTS},
        )
        for pred in (judged["detections"] if judged else [])
    ]
    sample["labels"] = fo.Detections(detections=labels)
    sample["detections"] = fo.Detections(detections=detections)
    sample["suspects"] = fo.Detections(detections=suspects)
    sample["earlier"] = fo.Detections(detections=boxes_in(sample, "earlier") + retired)
    sample["ingested"] = list(map(key_of, state.labels))
    sample["suspect"] = max((suspect.confidence for suspect in suspects), default=None)
    sample["errors"] = error_count(judged) if judged else None
    for key in COUNT_KEYS:
        sample[key] = judged[key] if judged else None


def _box(label: Label, sample: fo.Sample, **attributes: Any) -> fo.Detection:
    return fo.Detection(label=label.name, bounding_box=_relative(label, sample), **attributes)


def _relative(label: Label, sample: fo.Sample) -> list[float]:
    """Return a label's box in FiftyOne's form: x, y, width and height, in shares of the image."""
    x1, y1, x2, y2 = label.box
    width, height = sample.metadata.width, sample.metadata.height
    return [x1 / width, y1 / height, (x2 - x1) / width, (y2 - y1) / height]


def _merged_labels(
    sample: fo.Sample, state: ImageState, matched: Mapping[str, Label]
) -> tuple[list[fo.Detection], list[fo.Detection]]:
    """Return the boxes for the field `labels`, and those that retire to `earlier`.

    A box takes on its matched label's class and position, unless the user has edited them.
    """
    kept = []
    retired = []
    for box, key in keyed_labels(sample):
        current = label_of(box, sample)
        new_label = matched.get(key or box.id)
        if key and new_label and key_of(new_label) != key:
            earlier = [x for x in (label_at(key), after_fixes(label_at(key), state.fixes)) if x]
            if any(current.name == label.name for label in earlier):
                box.label = new_label.name
            if any(is_unmoved(current, label) for label in earlier):
                box.bounding_box = _relative(new_label, sample)
        if new_label or not key:
            box["ingested"] = new_label and key_of(new_label)
            kept.append(box)
            continue
        tags = tags_of(box)
        is_edited = DROP not in tags and not is_as_ingested(current, key)
        if is_edited or tags - {ACCEPT, DROP}:
            retired.append(box)
    claimed = set(matched.values())
    new = [
        _box(label, sample, ingested=key_of(label), iscrowd=label.crowd)
        for label in state.labels
        if label not in claimed
    ]
    return kept + new, retired


def _merged_suspects(
    sample: fo.Sample, state: ImageState, matched: Mapping[str, Label]
) -> tuple[list[fo.Detection], list[fo.Detection]]:
    """Return the boxes for the field `suspects`, and those that retire to `earlier`.

    A tagged suspect stays until the labels settle it, and no new one repeats it.
    """

    def is_open(box: fo.Detection) -> bool:
        key = box.ingested
        if not key:
            return not any(same_label(label_of(box, sample), label) for label in state.labels)
        doubted = label_at(key)
        return key in matched and (
            key_of(matched[key]) == key or after_fixes(doubted, state.fixes) == doubted
        )

    kept = []
    retired = []
    for box in (box for box in boxes_in(sample, "suspects") if box.tags):
        if is_open(box):
            kept.append(box)
            if new_label := matched.get(box.ingested):
                box["ingested"] = key_of(new_label)
                if box.kind != "location":
                    box.bounding_box = _relative(new_label, sample)
        elif tags_of(box) - {ACCEPT}:
            retired.append(box)

    def repeats(box: fo.Detection, earlier: fo.Detection) -> bool:
        iou = mask.iou([[*box.bounding_box]], [[*earlier.bounding_box]], [0]).item()
        return box.ingested == earlier.ingested and bool(box.ingested or iou >= MATCH_IOU)

    new = [_suspect(suspect, sample) for suspect in state.suspects]
    return kept + [box for box in new if not any(repeats(box, old) for old in kept)], retired


def _suspect(suspect: Suspect, sample: fo.Sample) -> fo.Detection:
    """Return a suspect's box, named by its fix, where the label should be or else where it is."""
    key = key_of(Label(suspect["label"], suspect["box"])) if suspect["label"] else None
    proposed = suspect["proposed"]
    label = Label(proposed["label"], proposed["box"]) if proposed else label_at(key or "")
    kind = suspect["kind"]
    fix = {
        "missing": f"add {label.name}",
        "class": f"{suspect['label']} to {label.name}",
        "location": f"move {label.name}",
        "spurious": f"remove {label.name}",
    }[kind]
    attributes = {"kind": kind, "proposed": proposed and label.name, "ingested": key}
    return _box(label._replace(name=fix), sample, confidence=suspect["score"], **attributes)
