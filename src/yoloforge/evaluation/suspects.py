"""Labels that are probably wrong, by how far a model that never trained on them disagrees.

Each detection speaks for the one label that it overlaps most, so that in a crowded image a
neighbour's detection neither clears a label nor accuses it.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypedDict

import numpy as np
from pycocotools import mask

from yoloforge.data.records import Box
from yoloforge.evaluation.causes import NONE
from yoloforge.evaluation.matching import MATCH_IOU, Floats, Indices, Matches

KINDS = ("missing", "class", "location", "spurious")
LISTED = 0.25
"""A lower score is no reason to look."""
LIKELY = 0.5

_TOUCHING, _FITTING = 0.25, 0.6
"""Between these IoUs, a detection goes from saying nothing of a label to vouching for it."""
_PRIOR_LABELS = 5
"""A class's typical values lean on those of all classes as if on so many labels of its own."""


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
    """For each label, from the detections that speak for it."""

    own: Floats
    """The most that any of its class vouches for it."""
    other: Floats
    rival: Indices
    """The detection of another class that gives `other`."""
    surest: Indices
    """The surest of its class, however it fits."""
    iou: Floats
    """With that."""


def find_suspects(matches: Matches, split: str) -> list[Suspect]:
    """Likeliest first. A label is listed once, under its likeliest kind."""
    truth, found = matches.truth, matches.found
    if not (matches.counts[0].any() and len(found)):
        return []
    evidence = _gather(matches)
    scores = _doubts(matches, evidence)
    kinds, doubt = list(scores), np.stack(list(scores.values())) * matches.counts[0]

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
    for row, score in _unlabelled(matches):
        suspects.append(suspect(found.image[row], "missing", score, NONE, row))
    return sorted(suspects, key=lambda suspect: -suspect["score"])


def _gather(matches: Matches) -> _Evidence:
    truth, found = matches.truth, matches.found
    own, other, iou = np.zeros((3, len(truth)))
    rival, surest = np.full((2, len(truth)), NONE)
    for ours, theirs, overlaps in matches.each_image():
        if not overlaps.size:
            continue
        overlaps = overlaps * ~truth.crowd[theirs]
        same = found.category[ours, None] == truth.category[theirs]
        speaks = (overlaps >= overlaps.max(1, keepdims=True)) | (overlaps >= _FITTING)
        fit = ((overlaps - _TOUCHING) / (_FITTING - _TOUCHING)).clip(0, 1)
        vouching = found.score[ours, None] * fit * speaks
        own[theirs], other[theirs] = (vouching * same).max(0), (vouching * ~same).max(0)
        rival[theirs] = ours[(vouching * ~same).argmax(0)]
        beliefs = found.score[ours, None] * (speaks & same & (overlaps >= _TOUCHING))
        best = beliefs.argmax(0)
        surest[theirs] = np.where(beliefs.any(0), ours[best], NONE)
        iou[theirs] = overlaps[best, np.arange(len(theirs))] * beliefs.any(0)
    return _Evidence(own, other, rival, surest, iou)


def _doubts(matches: Matches, evidence: _Evidence) -> dict[str, Floats]:
    """From 0 to 1, for each label. Each is measured against what is usual for its class."""
    own, other, category = evidence.own, evidence.other, matches.truth.category
    belief = np.append(matches.found.score, 0)[evidence.surest]
    everything = matches.counts[0]

    def usual(values: Floats, among: np.ndarray) -> Floats:
        """[class]"""
        overall, classes = values[among].mean() if among.any() else 0, len(matches.names)
        total = np.bincount(category[among], values[among], classes) + _PRIOR_LABELS * overall
        return total / (np.bincount(category[among], minlength=classes) + _PRIOR_LABELS)

    sure = np.maximum(usual(own, everything), 0.05)
    rival_sure = (other / sure[matches.found.category[evidence.rival]]).clip(0, 1)
    seen = (np.maximum(own, belief) / sure[category] + rival_sure).clip(0, 1)
    error = 1 - evidence.iou
    usual_error = np.maximum(usual(error, everything & (evidence.iou >= MATCH_IOU)), 0.05)
    unseen = (1 - seen) ** 4
    return {
        "class": rival_sure**0.5 * (other / np.maximum(own + other, 1e-9)) ** 2,
        "location": (belief / sure[category]).clip(0, 1)
        * (1 - 1.5 * usual_error[category] / error.clip(1e-9)).clip(0) ** 0.5
        * (1 - own / belief.clip(1e-9) / 2),
        "spurious": unseen * (1 - usual(unseen, everything)[category]),
    }


def _unlabelled(matches: Matches) -> Iterator[tuple[int, float]]:
    """Sure detections that lie on no label, in no crowd, and on no surer one of their like."""
    found = matches.found
    for ours, _, overlaps in matches.each_image():
        taken: list[int] = []
        clear = 1 - (overlaps.max(1, initial=0) / MATCH_IOU).clip(0, 1) ** 2
        for row, score in zip(ours, found.score[ours] * clear, strict=True):
            if score >= LISTED and not (
                taken
                and mask.iou(found.xywh[[row]], found.xywh[taken], [0] * len(taken)).max()
                >= _TOUCHING
            ):
                taken.append(row)
                yield row, score
