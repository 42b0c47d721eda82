"""The format of errors.json, as typed records. Read from JSON, each tuple is a list."""

from pathlib import Path
from typing import Literal, NotRequired, TypedDict

from yoloforge.structures.box_formats import Box
from yoloforge.utils.files import read_versioned

FORMAT = 2

Verdict = Literal["hit", "miss", "false alarm", "ignored"]
Interval = tuple[float, float] | None
"""The ends of a score's 95% interval, or None if the score is undefined."""
COUNT_KEYS: tuple[Literal["hits", "misses", "false_alarms"], ...] = (
    "hits",
    "misses",
    "false_alarms",
)


class Counts(TypedDict):
    """True positives, false negatives and false positives, at the document's confidence."""

    hits: int
    misses: int
    false_alarms: int


class JudgedBox(TypedDict):
    """A label or a detection, with its verdict."""

    label: str
    box: Box
    verdict: Verdict
    score: NotRequired[float]
    cause: NotRequired[str]
    iou: NotRequired[float]
    other: NotRequired[int]
    """The position, among the image's boxes of the other kind, of the one that `iou` is with."""


class JudgedImage(Counts):
    """An image's labels and detections, with their verdicts."""

    index: int
    """The image's position in its split."""
    file: str
    labels: list[JudgedBox]
    detections: list[JudgedBox]


class CauseCost(TypedDict):
    """How many errors have one cause, and what they cost."""

    count: int
    ap_lost: float | None
    """What AP50 would gain if only these errors were undone. None if there are no objects."""


class ClassScores(TypedDict):
    """One class's APs, each None where the class has no objects of that size."""

    ap: float | None
    ap50: float | None
    ap75: float | None
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None
    intervals: dict[str, Interval]


class JudgedClass(ClassScores, Counts):
    """One class's APs and counts."""


class ConfusionCell(TypedDict):
    """How often a label of one class was detected as another. None stands for no box."""

    label: str | None
    detected: str | None
    count: int


class JudgedSplit(Counts):
    """All that is known of a model's errors in one split."""

    errors: dict[str, CauseCost]
    """The cost of each cause."""
    intervals: dict[str, Interval]
    """The interval of each of COCO's six APs."""
    classes: dict[str, JudgedClass]
    confusion: list[ConfusionCell]
    """The cells of the confusion matrix that are not 0, largest first."""
    curves: dict[str, list[float]]
    """The precision at IoU 0.5, at recall 0, 0.01, ..., 1, of each class that has objects."""
    images: list[JudgedImage]
    """Every image, those with the most errors first."""


class Proposal(TypedDict):
    """The label that a suspect proposes."""

    label: str
    box: Box


class Suspect(TypedDict):
    """A label that is probably wrong, or an object that probably lacks one."""

    file: str
    split: str
    kind: str
    score: float
    box: Box
    """The box of the doubted label, or of the missing object."""
    label: str | None
    """The doubted label's class."""
    proposed: Proposal | None
    """The label that should be there in its place."""


class ErrorsDocument(TypedDict):
    """The whole of errors.json."""

    format: int
    confidence: float
    """The score that a detection needs in order to be counted."""
    iou: float
    """The IoU that a hit needs."""
    labels: dict[str, str]
    """The digest of each split's labels, by which the viewer knows verdicts that are stale."""
    advice: list[str]
    """The next steps, most promising first."""
    checked: list[str]
    """The splits that were searched for suspects."""
    suspects: list[Suspect]
    """The suspects of all those splits, likeliest first."""
    splits: dict[str, JudgedSplit]


def read_errors(path: Path) -> ErrorsDocument:
    """Read errors.json, and raise if it has another format."""
    return read_versioned(path, FORMAT)


def object_count(counts: Counts) -> int:
    """Return the number of labelled objects, crowds left out."""
    return counts["hits"] + counts["misses"]


def error_count(counts: Counts) -> int:
    """Return the number of misses and false alarms."""
    return counts["misses"] + counts["false_alarms"]
