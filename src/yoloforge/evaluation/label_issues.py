"""Labels that are probably wrong, by how far a model that never trained on them disagrees.

Every doubt is measured against what is usual for labels of that class and size, so a class that
the model has not learnt is not called wrong.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from pycocotools import mask

from yoloforge.evaluation.errors_document import Proposal, Suspect
from yoloforge.evaluation.matching import MATCH_IOU, NONE, Bools, Floats, Ints, Matches

KINDS = ("missing", "class", "location", "spurious")
LISTED = 0.25
"""The least score at which a suspect is listed."""
LIKELY = 0.5
"""The least score at which a suspect is called likely."""

_TOUCHING, _FITTING = 0.25, 0.6
"""Between these IoUs, a detection goes from saying nothing of a label to supporting it fully."""
_FAINT_TRACE = 0.05
"""A label with this share of the usual trace is as likely to be spurious as not."""
_LEAST_ERROR = 0.1
"""The least 1 - IoU that is taken as usual: two people's boxes differ by this much."""
_PRIOR_LABELS = 5
"""The weight, in labels, that the mean over all labels has in what is usual for a group."""
_TRUSTED_AGREEMENT = 0.7
"""A model that agrees with fewer of the labels than this is more likely to be wrong itself."""


class _Evidence(NamedTuple):
    """What the detections say of each label.

    A detection speaks only for the label that it overlaps most, or that it fits, so that in a
    crowded image a neighbour's detection neither clears a label nor accuses it.
    """

    support: Floats
    """The greatest score times fit of a detection of the label's class."""
    rival_support: Floats
    """The greatest score times fit of a detection of another class."""
    rival_pred: Ints
    """The detection that gives `rival_support`."""
    top_pred: Ints
    """The highest-scoring detection of the label's class, however it fits, or NONE."""
    top_iou: Floats
    """The label's IoU with `top_pred`."""
    trace: Floats
    """How much any detection at all, however faint, has the label's outline."""


def find_suspects(matches: Matches, split: str) -> list[Suspect]:
    """Return a split's suspects, likeliest first, with each label once under its likeliest kind."""
    gt, pred = matches.gt, matches.pred
    if not (matches.is_object.any() and len(pred)):
        return []
    evidence = _gather_evidence(matches)
    is_agreed = evidence.support > np.maximum(evidence.rival_support, 0.1)
    trust = min(1, is_agreed[matches.is_object].mean() / _TRUSTED_AGREEMENT)
    by_kind = _doubts(matches, evidence)
    kinds = list(by_kind)
    doubts = trust * np.stack(list(by_kind.values())) * matches.is_object  # [kind, label]

    def suspect(image: int, kind: str, score: float, gt_row: int, pred_row: int) -> Suspect:
        box = pred.box(pred_row) if gt_row == NONE else gt.box(gt_row)
        proposed = None
        if kind != "spurious":
            proposed = Proposal(
                label=matches.class_names[pred.category[pred_row]],
                box=box if kind == "class" else pred.box(pred_row),
            )
        return Suspect(
            file=matches.labels["images"][image]["file_name"],
            split=split,
            kind=kind,
            score=round(float(score), 4),
            box=box,
            label=None if gt_row == NONE else matches.class_names[gt.category[gt_row]],
            proposed=proposed,
        )

    suspects = []
    for row in np.flatnonzero(doubts.max(0) >= LISTED).tolist():
        kind = kinds[doubts[:, row].argmax()]
        pred_row = evidence.rival_pred[row] if kind == "class" else evidence.top_pred[row]
        suspects.append(suspect(gt.image[row], kind, doubts[:, row].max(), row, pred_row))
    for row, score in _unlabelled(matches, trust):
        suspects.append(suspect(pred.image[row], "missing", score, NONE, row))
    return sorted(suspects, key=lambda suspect: -suspect["score"])


def _gather_evidence(matches: Matches) -> _Evidence:
    gt, pred = matches.gt, matches.pred
    support, rival_support, top_iou, trace = np.zeros((4, len(gt)))
    rival_pred, top_pred = np.full((2, len(gt)), NONE)
    for pred_rows, gt_rows, ious in matches.each_image():
        if not ious.size:
            continue
        ious = ious * ~gt.crowd[gt_rows]
        scores = pred.score[pred_rows, None]
        same_class = pred.category[pred_rows, None] == gt.category[gt_rows]
        trace[gt_rows] = (scores * ious**4).max(0)

        speaks = (ious >= ious.max(1, keepdims=True)) | (ious >= _FITTING)
        fit = ((ious - _TOUCHING) / (_FITTING - _TOUCHING)).clip(0, 1)
        supports = scores * fit * speaks
        support[gt_rows] = (supports * same_class).max(0)
        rival_support[gt_rows] = (supports * ~same_class).max(0)
        rival_pred[gt_rows] = pred_rows[(supports * ~same_class).argmax(0)]

        touching_scores = scores * (speaks & same_class & (ious >= _TOUCHING))
        top = touching_scores.argmax(0)
        is_touched = touching_scores.any(0)
        top_pred[gt_rows] = np.where(is_touched, pred_rows[top], NONE)
        top_iou[gt_rows] = ious[top, np.arange(len(gt_rows))] * is_touched
    return _Evidence(support, rival_support, rival_pred, top_pred, top_iou, trace)


def _doubts(matches: Matches, evidence: _Evidence) -> dict[str, Floats]:
    """Return, for each kind of wrong label, a doubt of each label from 0 to 1."""
    gt, pred = matches.gt, matches.pred
    support, rival_support, rival_pred, top_pred, iou, trace = evidence
    octave = np.log2(gt.xywh[:, 2:].prod(1).clip(1)) // 2
    size_group = np.unique([gt.category, octave], axis=1, return_inverse=True)[1]

    def usual(values: Floats, groups: Ints, among: Bools) -> Floats:
        """Return each group's mean over the labels `among`, shrunk towards the overall mean."""
        among = among & matches.is_object
        count = max(matches.class_count, groups.max() + 1)
        overall = values[among].sum() / max(1, among.sum())
        totals = np.bincount(groups[among], values[among], count) + _PRIOR_LABELS * overall
        return (totals / (np.bincount(groups[among], minlength=count) + _PRIOR_LABELS)).clip(1e-6)

    usual_support = usual(support, gt.category, support > rival_support)
    rival_confidence = (rival_support / usual_support[pred.category[rival_pred]]).clip(0, 1)
    outvoted = (rival_support / (support + rival_support).clip(1e-9)) ** 2

    confidence = (np.append(pred.score, 0)[top_pred] / usual_support[gt.category]).clip(0, 1)
    usual_error = usual(1 - iou, size_group, iou >= MATCH_IOU)[size_group].clip(_LEAST_ERROR)
    looseness = (1 - (1.5 * usual_error / (1 - iou).clip(1e-9)) ** 2).clip(0)
    same_object = ((iou - _TOUCHING) / 0.15).clip(0, 1)

    usual_trace = usual(trace, gt.category, matches.is_object)[gt.category]
    unseen = 1 / (1 + trace / (_FAINT_TRACE * usual_trace))
    usual_unseen = usual(unseen, size_group, matches.is_object)[size_group]
    return {
        "class": rival_confidence**0.5 * outvoted,
        "location": confidence * looseness * same_object,
        "spurious": unseen * (1 - usual_unseen**2),
    }


def _unlabelled(matches: Matches, trust: float) -> Iterator[tuple[int, float]]:
    """Yield the row and the suspect score of each confident detection that has no label.

    It lies on no label, in no crowd, and on no higher-scoring detection that was yielded.
    """
    pred = matches.pred
    for pred_rows, _, ious in matches.each_image():
        taken: list[int] = []
        clearance = 1 - (ious.max(1, initial=0) / MATCH_IOU).clip(0, 1) ** 2
        for row, score in zip(pred_rows, trust * pred.score[pred_rows] * clearance, strict=True):
            if score < LISTED:
                continue
            with_taken = mask.iou(pred.xywh[[row]], pred.xywh[taken], [0] * len(taken))
            if np.max(with_taken, initial=0) < _TOUCHING:
                taken.append(row)
                yield row, score
