"""Brings a sample up to date with the dataset and the last run, and keeps the user's work on it.

A tagged box that a new run would replace moves to the field `earlier`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import fiftyone as fo
from pycocotools import mask

from yoloforge.data.fixes import Fix, same_label
from yoloforge.data.records import Label
from yoloforge.evaluation.label_issues import Suspect
from yoloforge.evaluation.matching import MATCH_IOU
from yoloforge.evaluation.verdicts import Counts, JudgedImage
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


class State(NamedTuple):
    """What the project now knows of an image."""

    labels: Sequence[Label]
    judged: JudgedImage | None = None
    suspects: Sequence[Suspect] = ()
    fixes: Sequence[Fix] = ()


def refresh(sample: fo.Sample, state: State) -> None:
    for suspect in accepted(sample):
        suspect.tags = suspect.tags if ACCEPT in tags_of(suspect) else [*suspect.tags, ACCEPT]
    drawn = {box.id: label_of(box, sample) for box, key in keyed_labels(sample) if not key}
    heirs = match_labels(sample.ingested or [], drawn, state.labels, state.fixes)
    labels, retired = _merged_labels(sample, state, heirs)
    suspects, settled = _merged_suspects(sample, state, heirs)
    retired += settled + [box for box in boxes_in(sample, "detections") if box.tags]

    judged = state.judged
    verdicts = {
        key_of(Label(x["label"], x["box"])): x for x in (judged["labels"] if judged else [])
    }
    doubts = {suspect.ingested: suspect.confidence for suspect in suspects if suspect.ingested}
    for box in labels:
        box.tags = [tag for tag in box.tags if tag.strip().lower() != ACCEPT]  # now on its suspect
        box["suspect"] = doubts.get(box.ingested)
        for name in _JUDGEMENTS:
            box[name] = verdicts.get(box.ingested, {}).get(name)  # type: ignore[call-overload]
    detections = [
        _box(
            Label(x["label"], x["box"]),
            sample,
            confidence=x["score"],
            **{n: x.get(n) for n in _JUDGEMENTS},
        )
        for x in (judged["detections"] if judged else [])
    ]
    fields = {"labels": labels, "detections": detections, "suspects": suspects}
    for field, boxes in (fields | {"earlier": boxes_in(sample, "earlier") + retired}).items():
        sample[field] = fo.Detections(detections=boxes)
    sample["ingested"] = list(map(key_of, state.labels))
    sample["suspect"] = max((suspect.confidence for suspect in suspects), default=None)
    sample["errors"] = judged and judged["misses"] + judged["false_alarms"]
    for name in Counts.__annotations__:
        sample[name] = judged and judged.get(name)


def _box(label: Label, sample: fo.Sample, **attributes: Any) -> fo.Detection:
    return fo.Detection(label=label.name, bounding_box=_relative(label, sample), **attributes)


def _relative(label: Label, sample: fo.Sample) -> list[float]:
    (x1, y1, x2, y2), width, height = label.box, sample.metadata.width, sample.metadata.height
    return [x1 / width, y1 / height, (x2 - x1) / width, (y2 - y1) / height]


def _merged_labels(
    sample: fo.Sample, state: State, heirs: Mapping[str, Label]
) -> tuple[list[fo.Detection], list[fo.Detection]]:
    """A box takes on its heir's class and place, unless edited. Also gives the boxes to retire."""
    kept, retired = [], []
    for box, key in keyed_labels(sample):
        current, heir = label_of(box, sample), heirs.get(key or box.id)
        if key and heir and key_of(heir) != key:
            earlier = [x for x in (label_at(key), after_fixes(label_at(key), state.fixes)) if x]
            if any(current.name == label.name for label in earlier):
                box.label = heir.name
            if any(is_unmoved(current, label) for label in earlier):
                box.bounding_box = _relative(heir, sample)
        if heir or not key:
            box["ingested"] = heir and key_of(heir)
            kept.append(box)
        elif (tags := tags_of(box)) - {ACCEPT, DROP} or not (
            DROP in tags or is_as_ingested(current, key)
        ):
            retired.append(box)
    claimed = set(heirs.values())
    new = [x for x in state.labels if x not in claimed]
    return kept + [_box(x, sample, ingested=key_of(x), iscrowd=x.crowd) for x in new], retired


def _merged_suspects(
    sample: fo.Sample, state: State, heirs: Mapping[str, Label]
) -> tuple[list[fo.Detection], list[fo.Detection]]:
    """A tagged suspect stays until the labels settle it, and no new one repeats it."""

    def is_open(box: fo.Detection) -> bool:
        if not (key := box.ingested):
            return not any(same_label(label_of(box, sample), label) for label in state.labels)
        doubted = label_at(key)
        return key in heirs and (
            key_of(heirs[key]) == key or after_fixes(doubted, state.fixes) == doubted
        )

    kept, retired = [], []
    for box in (box for box in boxes_in(sample, "suspects") if box.tags):
        if is_open(box):
            kept.append(box)
            if heir := heirs.get(box.ingested):
                box["ingested"] = key_of(heir)
                if box.kind != "location":
                    box.bounding_box = _relative(heir, sample)
        elif tags_of(box) - {ACCEPT}:
            retired.append(box)

    def repeats(box: fo.Detection, earlier: fo.Detection) -> bool:
        overlap = mask.iou([[*box.bounding_box]], [[*earlier.bounding_box]], [0]).item()
        return box.ingested == earlier.ingested and bool(box.ingested or overlap >= MATCH_IOU)

    new = [_suspect(suspect, sample) for suspect in state.suspects]
    return kept + [box for box in new if not any(repeats(box, old) for old in kept)], retired


def _suspect(suspect: Suspect, sample: fo.Sample) -> fo.Detection:
    """Named by its fix, and drawn where the label should be, or else where it is."""
    key = key_of(Label(suspect["label"], suspect["box"])) if suspect["label"] else None
    proposed = suspect["proposed"]
    label = Label(proposed["label"], proposed["box"]) if proposed else label_at(key or "")
    fix = {
        "missing": f"add {label.name}",
        "class": f"{suspect['label']} to {label.name}",
        "location": f"move {label.name}",
        "spurious": f"remove {label.name}",
    }[kind := suspect["kind"]]
    attributes = {"kind": kind, "proposed": proposed and label.name, "ingested": key}
    return _box(label._replace(name=fix), sample, confidence=suspect["score"], **attributes)
