"""Which of an image's labels, after a new ingest, is which of those that the viewer showed."""

from collections.abc import Mapping, Sequence

from pycocotools import mask
from scipy.optimize import linear_sum_assignment

from yoloforge.data.fixes import Fix, same_label
from yoloforge.data.records import Label
from yoloforge.evaluation.matching import MATCH_IOU
from yoloforge.integrations.fiftyone.decisions import key_of, label_at
from yoloforge.structures.box_formats import to_xywh


def after_fixes(label: Label, fixes: Sequence[Fix]) -> Label | None:
    now: Label | None = label
    for fix in fixes:
        if now and fix.was and same_label(fix.was, now):
            now = fix.now
    return now


def match_labels(
    shown: Sequence[str], drawn: Mapping[str, Label], labels: Sequence[Label], fixes: Sequence[Fix]
) -> dict[str, Label]:
    """By the key of a shown label, or the id of a box that the user drew.

    A label that is no longer there as it was is looked for where the fixes would have put it.
    """
    unclaimed = {key_of(label): label for label in labels}
    heirs = {key: unclaimed.pop(key) for key in shown if key in unclaimed}
    expected = {key: after_fixes(label_at(key), fixes) for key in shown if key not in heirs}
    sought = {key: label for key, label in expected.items() if label} | dict(drawn)
    if sought and unclaimed:
        keys, candidates = list(sought), list(unclaimed.values())
        places = ([to_xywh(label.box) for label in side] for side in (sought.values(), candidates))
        overlaps = mask.iou(*places, [0] * len(candidates))
        for row, column in zip(*linear_sum_assignment(overlaps, maximize=True), strict=True):
            if overlaps[row, column] >= MATCH_IOU:
                heirs[keys[row]] = candidates[column]
    return heirs
