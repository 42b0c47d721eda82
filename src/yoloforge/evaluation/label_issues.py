"""Labels that are probably wrong, by how far a model that never trained on them disagrees.

Every doubt is measured against what is usual for labels of that class and size, so a class that
the model has not learnt is not called wrong.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask

from yoloforge.evaluation.error_causes import NONE
from yoloforge.evaluation.matching import MATCH_IOU, Floats, Indices, Matches
from yoloforge.structures.box_formats import Box

KINDS = ("missing", "class", "location", "spurious")
LISTED = 0.25
"""A lower score is no reason to look."""
LIKELY = 0.5

_TOUCHING, _FITTING = 0.25, 0.6
"""Between these IoUs, a detection goes from saying nothing of a label to vouching for it."""
_FAINT_TRACE = 0.05
"""A label with this share of the usual trace is as likely to be spurious as not."""
_LEAST_ERROR = 0.1
"""Of 1 - IoU. However tight a model's boxes are, two people's differ by this much."""
_PRIOR_LABELS = 5
"""What is usual for a group leans on all labels, as if on so many of its own."""
_TRUSTED_AGREEMENT = 0.7
"""A model that agrees with fewer of the labels than this is more likely to be wrong itself."""


class Proposal(TypedDict):
    label: str
    box: Box


class Suspect(TypedDict):
    file: str
    split: str
    kind: str
    score: float
    box: Box
    """The doubted label's, or the missing object's."""
    label: str | None
    """The doubted label's class."""
    proposed: Proposal | None
    """What should be there in its place."""


class _Evidence(NamedTuple):
    """For each label. A detection speaks only for the label that it overlaps most, or that it
    fits, so that in a crowded image a neighbour's neither clears a label nor accuses it."""

    own: Floats
    """The most that a detection of its class vouches for it."""
    other: Floats
    rival: Indices
    """The detection of another class that gives `other`."""
    surest: Indices
    """The surest of its class, however it fits."""
    iou: Floats
    """With that."""
    trace: Floats
    """How much any detection at all, however faint, has its outline."""


def find_suspects(matches: Matches, split: str) -> list[Suspect]:
    """Likeliest first. A label is listed once, under its likeliest kind."""
    truth, found = matches.truth, matches.found
    if not (matches.counts[0].any() and len(found)):
        return []
    evidence = _gather(matches)
    scores = _doubts(matches, evidence)
    agreement = (evidence.own > np.maximum(evidence.other, 0.1))[matches.counts[0]].mean()
    trust = min(1, agreement / _TRUSTED_AGREEMENT)
    kinds, doubt = list(scores), trust * np.stack(list(scores.values())) * matches.counts[0]

    def suspect(image: int, kind: str, score: float, label: int, detection: int) -> Suspect:
        name = None if label == NONE else matches.names[truth.category[label]]
        box = found.box(detection) if label == NONE else truth.box(label)
        proposed = None
        if kind != "spurious":
            place = box if kind == "class" else found.box(detection)
            proposed = Proposal(label=matches.names[found.category[detection]], box=place)
        file, score = matches.labels["images"][image]["file_name"], round(float(score), 4)
        return Suspect(
            file=file, split=split, kind=kind, score=score, box=box, label=name, proposed=proposed
        )

    suspects = []
    for row in np.flatnonzero(doubt.max(0) >= LISTED).tolist():
        kind = kinds[doubt[:, row].argmax()]
        detection = evidence.rival[row] if kind == "class" else evidence.surest[row]
        suspects.append(suspect(truth.image[row], kind, doubt[:, row].max(), row, detection))
    for row, score in _unlabelled(matches, trust):
        suspects.append(suspect(found.image[row], "missing", score, NONE, row))
    return sorted(suspects, key=lambda suspect: -suspect["score"])


def _gather(matches: Matches) -> _Evidence:
    truth, found = matches.truth, matches.found
    own, other, iou, trace = np.zeros((4, len(truth)))
    rival, surest = np.full((2, len(truth)), NONE)
    for ours, theirs, overlaps in matches.each_image():
        if not overlaps.size:
            continue
        overlaps = overlaps * ~truth.crowd[theirs]
        same = found.category[ours, None] == truth.category[theirs]
        trace[theirs] = (found.score[ours, None] * overlaps**4).max(0)
        speaks = (overlaps >= overlaps.max(1, keepdims=True)) | (overlaps >= _FITTING)
        fit = ((overlaps - _TOUCHING) / (_FITTING - _TOUCHING)).clip(0, 1)
        vouching = found.score[ours, None] * fit * speaks
        own[theirs], other[theirs] = (vouching * same).max(0), (vouching * ~same).max(0)
        rival[theirs] = ours[(vouching * ~same).argmax(0)]
        probs = found.score[ours, None] * (speaks & same & (overlaps >= _TOUCHING))
        best = probs.argmax(0)
        surest[theirs] = np.where(probs.any(0), ours[best], NONE)
        iou[theirs] = overlaps[best, np.arange(len(theirs))] * probs.any(0)
    return _Evidence(own, other, rival, surest, iou, trace)


def _doubts(matches: Matches, evidence: _Evidence) -> dict[str, Floats]:
    """From 0 to 1, for each label."""
    truth, (own, other, rival, surest, iou, trace) = matches.truth, evidence
    octave = np.log2(truth.xywh[:, 2:].prod(1).clip(1)) // 2
    by_size = np.unique([truth.category, octave], axis=1, return_inverse=True)[1]

    def usual(values: Floats, groups: Indices, among: NDArray[np.bool_]) -> Floats:
        """[group]"""
        among, count = among & matches.counts[0], max(len(matches.names), groups.max() + 1)
        overall = values[among].sum() / max(1, among.sum())
        totals = np.bincount(groups[among], values[among], count) + _PRIOR_LABELS * overall
        return (totals / (np.bincount(groups[among], minlength=count) + _PRIOR_LABELS)).clip(1e-6)

    everything = np.ones(len(truth), bool)
    sure = usual(own, truth.category, own > other)
    rival_belief = (other / sure[matches.found.category[rival]]).clip(0, 1)
    outvoted = (other / (own + other).clip(1e-9)) ** 2

    belief = (np.append(matches.found.score, 0)[surest] / sure[truth.category]).clip(0, 1)
    usual_error = usual(1 - iou, by_size, iou >= MATCH_IOU)[by_size].clip(_LEAST_ERROR)
    looseness = (1 - (1.5 * usual_error / (1 - iou).clip(1e-9)) ** 2).clip(0)
    same_object = ((iou - _TOUCHING) / 0.15).clip(0, 1)

    unseen = 1 / (
        1 + trace / (_FAINT_TRACE * usual(trace, truth.category, everything)[truth.category])
    )
    return {
        "class": rival_belief**0.5 * outvoted,
        "location": belief * looseness * same_object,
        "spurious": unseen * (1 - usual(unseen, by_size, everything)[by_size] ** 2),
    }


def _unlabelled(matches: Matches, trust: float) -> Iterator[tuple[int, float]]:
    """Sure detections that lie on no label, in no crowd, and on no surer one of their like."""
    found = matches.found
    for ours, _, overlaps in matches.each_image():
        taken: list[int] = []
        clear = 1 - (overlaps.max(1, initial=0) / MATCH_IOU).clip(0, 1) ** 2
        for row, score in zip(ours, trust * found.score[ours] * clear, strict=True):
            if score >= LISTED and not (
                taken
                and mask.iou(found.xywh[[row]], found.xywh[taken], [0] * len(taken)).max()
                >= _TOUCHING
            ):
                taken.append(row)
                yield row, score
