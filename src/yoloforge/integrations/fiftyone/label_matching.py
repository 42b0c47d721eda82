"""The matching of the labels that the viewer showed to an image's labels after a new ingest."""

from collections.abc import Mapping, Sequence

from pycocotools import mask
from scipy.optimize import linear_sum_assignment

from yoloforge.data.fixes import Fix, same_label
from yoloforge.data.records import Label
from yoloforge.evaluation.matching import MATCH_IOU
from yoloforge.integrations.fiftyone.decisions import key_of, label_at
from yoloforge.structures.box_formats import to_xywh


def after_fixes(label: Label, fixes: Sequence[Fix]) -> Label | None:
    """Return what the fixes, in order, make of a label, or None if they remove it."""
    now: Label | None = label
    for fix in fixes:
        if now and fix.was and same_label(fix.was, now):
            now = fix.now
    return now


def match_labels(
    shown: Sequence[str], drawn: Mapping[str, Label], labels: Sequence[Label], fixes: Sequence[Fix]
) -> dict[str, Label]:
    """Return the new label for each key of a shown label, and each id of a box that was drawn.

    A label that is no longer there as it was is looked for where the fixes would have put it.
    """
    unclaimed = {key_of(label): label for label in labels}
    matched = {key: unclaimed.pop(key) for key in shown if key in unclaimed}
    expected = {key: after_fixes(label_at(key), fixes) for key in shown if key not in matched}
    sought = {key: label for key, label in expected.items() if label} | dict(drawn)
    if sought and unclaimed:
        keys = list(sought)
        candidates = list(unclaimed.values())
        sought_xywh = [to_xywh(label.box) for label in sought.values()]
        candidates_xywh = [to_xywh(label.box) for label in candidates]
        ious = mask.iou(sought_xywh, candidates_xywh, [0] * len(candidates))
        for row, column in zip(*linear_sum_assignment(ious, maximize=True), strict=True):
            if ious[row, column] >= MATCH_IOU:
                matched[keys[row]] = candidates[column]
    return matched
