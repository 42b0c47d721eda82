"""Brings a sample up to date with the dataset and the last run, and keeps the user's work on it.

A tagged box that a new run would replace moves to the field `earlier`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import fiftyone as fo
from pycocotools import mask

from yoloforge.data.fixes import same_label
from yoloforge.data.records import Label
from yoloforge.evaluation.suspects import Suspect
from yoloforge.evaluation.verdicts import Counts, JudgedImage
from yoloforge.reporting.viewer.decisions import (
    ACCEPT,
    DROP,
    accepted,
    boxes_in,
    is_as_ingested,
    key_of,
    label_at,
    label_of,
    tags_of,
)

_JUDGEMENTS = ("verdict", "cause", "iou")


class State(NamedTuple):
    """What the project now knows of an image."""

    labels: Sequence[Label]
    judged: JudgedImage | None
    suspects: Sequence[Suspect]


def refresh(sample: fo.Sample, state: State) -> None:
    for suspect in accepted(sample):
        suspect.tags = suspect.tags if ACCEPT in tags_of(suspect) else [*suspect.tags, ACCEPT]
    labels, retired = _merged_labels(sample, state.labels)
    suspects, settled = _merged_suspects(sample, state)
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
    (x1, y1, x2, y2), width, height = label.box, sample.metadata.width, sample.metadata.height
    relative = [x1 / width, y1 / height, (x2 - x1) / width, (y2 - y1) / height]
    return fo.Detection(label=label.name, bounding_box=relative, **attributes)


def _merged_labels(
    sample: fo.Sample, labels: Sequence[Label]
) -> tuple[list[fo.Detection], list[fo.Detection]]:
    """Edits that are not yet in the dataset stay as they are. Also gives the boxes to retire."""
    old = [(box, getattr(box, "ingested", None)) for box in boxes_in(sample, "labels")]
    deleted = set(sample.ingested or []) - {key for _, key in old}
    unclaimed = {key: label for label in labels if (key := key_of(label)) not in deleted}
    kept, others, retired = [], [], []
    for box, was in old:
        if unclaimed.pop(was or "", None):
            kept.append(box)
        else:
            others.append((box, was))
    for box, was in others:
        current = label_of(box, sample)
        box["ingested"] = next((k for k, x in unclaimed.items() if same_label(x, current)), None)
        is_edited = not (was and is_as_ingested(current, was))
        if unclaimed.pop(box.ingested or "", None) or (is_edited and DROP not in tags_of(box)):
            kept.append(box)
        elif tags_of(box) - {ACCEPT, DROP}:
            retired.append(box)
    new = [_box(x, sample, ingested=key, iscrowd=x.crowd) for key, x in unclaimed.items()]
    return kept + new, retired


def _merged_suspects(
    sample: fo.Sample, state: State
) -> tuple[list[fo.Detection], list[fo.Detection]]:
    """A tagged suspect stays until the labels settle it, and no new one repeats it."""
    keys, kept, retired = set(map(key_of, state.labels)), [], []
    for box in (box for box in boxes_in(sample, "suspects") if box.tags):
        is_labelled = any(same_label(label_of(box, sample), label) for label in state.labels)
        if box.ingested in keys or not (box.ingested or is_labelled):
            kept.append(box)
        elif tags_of(box) - {ACCEPT}:
            retired.append(box)

    def repeats(box: fo.Detection, earlier: fo.Detection) -> bool:
        overlap = mask.iou([[*box.bounding_box]], [[*earlier.bounding_box]], [0]).item()
        return box.ingested == earlier.ingested and bool(box.ingested or overlap >= 0.5)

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
