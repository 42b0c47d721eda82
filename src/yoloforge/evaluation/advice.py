"""What to do next, in plain words. It is drawn from train and val, and never from test."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from yoloforge.data.audit.repair import narrow_side
from yoloforge.data.shards import Split
from yoloforge.errors import few
from yoloforge.evaluation.errors_document import JudgedSplit, Suspect, object_count
from yoloforge.evaluation.label_issues import LIKELY

_MOST_STEPS = 4
_LEAST_GAIN = 0.01
_SMALL_PX = 16
_ENOUGH_BOXES = 10
_WIDE_INTERVAL = 0.1
_LEARNT_AP50 = 0.5
_FIXABLE_SHARE = 1 / 3
"""A general remedy undoes only some of a cause's errors, so more particular advice goes first."""
_REMEDIES = {
    "class": "objects given the wrong class. Train for more epochs, or add examples of the classes "
    "that are confused{pair}",
    "location": "loose boxes. Raise model.resolution, or train for more epochs",
    "both": "boxes that are wrong in class and place. Train for more epochs, or a wider model",
    "duplicate": "objects found twice. Train for more epochs",
    "background": "detections where there is no label. Label any that are real objects, and add "
    "images of the rest as background",
    "missed": "objects that are never found. Train for more epochs, or add images like theirs",
}


class _Advice(NamedTuple):
    gain: float
    """A rough guess at the AP50 to be gained, which only orders the steps."""
    text: str


def next_steps(
    val: JudgedSplit, splits: Mapping[str, Split], suspects: Sequence[Suspect], resolution: int
) -> list[str]:
    """Return up to four steps that would improve the model, the most promising first."""
    if not object_count(val):
        return ["Add labelled images to val. Without them, nothing can be said of this model."]
    steps = [
        *_train_longer(val),
        *_check_labels(val, suspects),
        *_add_images(val, splits["train"]),
        *_raise_resolution(val, splits["val"], resolution),
        _fix_costliest_cause(val),
    ]
    texts = [step.text for step in sorted(steps, reverse=True) if step.gain >= _LEAST_GAIN]
    low, high = val["intervals"]["ap"] or (0, 0)
    if high - low > _WIDE_INTERVAL:
        texts[_MOST_STEPS - 1 :] = [
            f"Add images to val. With {len(splits['val']):,}, its AP could be anywhere from "
            f"{low:.2f} to {high:.2f}, which hides most changes."
        ]
    return texts[:_MOST_STEPS] or ["Nothing stands out: no cause costs 0.01 of AP50 on val."]


def _ap50_by_class(val: JudgedSplit) -> dict[str, float]:
    """Return the AP50 of each class that has objects."""
    classes = val["classes"].items()
    return {name: scores["ap50"] for name, scores in classes if scores["ap50"] is not None}


def _train_longer(val: JudgedSplit) -> Iterator[_Advice]:
    best = max(_ap50_by_class(val).values())
    if best < _LEARNT_AP50:
        yield _Advice(
            1,
            f"Train for longer: no class has a val AP50 over {best:.2f} yet. Raise train.epochs, "
            "or start from a pretrained model.backbone or model.weights.",
        )


def _check_labels(val: JudgedSplit, suspects: Sequence[Suspect]) -> Iterator[_Advice]:
    likely = [suspect for suspect in suspects if suspect["score"] >= LIKELY]
    if not likely:
        return
    kinds = Counter(suspect["kind"] for suspect in likely).most_common()
    splits = sorted({suspect["split"] for suspect in likely})
    in_val = sum(suspect["split"] == "val" for suspect in likely)
    more = "" if "train" in splits else " Set inspect.folds to 3 to check train as well."
    yield _Advice(
        max(in_val / object_count(val) / 2, _LEAST_GAIN),
        f"Check the labels. In {' and '.join(splits)}, {len(likely):,} look wrong "
        f"({', '.join(f'{count:,} {kind}' for kind, count in kinds)}). "
        f"Review them under Suspects in `yoloforge view`.{more}",
    )


def _add_images(val: JudgedSplit, train: Split) -> Iterator[_Advice]:
    """Advise on the classes that are short of boxes, and trail by more than their uncertainty."""
    ap50 = _ap50_by_class(val)
    mean = float(np.mean(list(ap50.values())))
    boxes = Counter(label.name for labels in train.labels for label in labels if not label.crowd)

    def trails(name: str) -> bool:
        interval = val["classes"][name]["intervals"]["ap50"]
        return interval is not None and interval[1] < mean

    scarce = [name for name in ap50 if boxes[name] < boxes.total() / len(ap50)]
    weak = sorted(filter(trails, scarce), key=lambda name: ap50[name])[:3]
    if weak:
        named = [f"{n} (AP50 {ap50[n]:.2f}, from {boxes[n]:,} training boxes)" for n in weak]
        yield _Advice(
            sum(mean - ap50[name] for name in weak) / len(ap50),
            f"Add images of {few(named)}. The average class has an AP50 of {mean:.2f} on val.",
        )


def _raise_resolution(val: JudgedSplit, split: Split, resolution: int) -> Iterator[_Advice]:
    """Advise on small objects that are missed, in images that have more pixels to give."""
    small_hits: list[bool] = []
    other_hits: list[bool] = []
    for image in val["images"]:
        size = split.size(image["index"])
        for label in image["labels"]:
            if label["verdict"] != "ignored" and max(size) > resolution:
                is_small = narrow_side(label["box"], size, resolution) < _SMALL_PX
                (small_hits if is_small else other_hits).append(label["verdict"] == "hit")
    if len(small_hits) < _ENOUGH_BOXES:
        return
    small_recall = float(np.mean(small_hits))
    other_recall = float(np.mean(other_hits or [True]))
    beside = f", against {other_recall:.0%} of the others" if other_hits else ""
    yield _Advice(
        (other_recall - small_recall) * len(small_hits) / object_count(val),
        f"Raise model.resolution. At {resolution} px, {len(small_hits):,} val objects are under "
        f"{_SMALL_PX} px across, and {small_recall:.0%} of those are found{beside}.",
    )


def _fix_costliest_cause(val: JudgedSplit) -> _Advice:
    ap_lost = {cause: cost["ap_lost"] or 0 for cause, cost in val["errors"].items()}
    cause = max(ap_lost, key=lambda cause: ap_lost[cause])
    cells = (c for c in val["confusion"] if c["label"] != c["detected"] and all(c.values()))
    pair = next((f", such as {c['label']} and {c['detected']}" for c in cells), "")
    remedy = _REMEDIES[cause].format(pair=pair)
    return _Advice(
        _FIXABLE_SHARE * ap_lost[cause],
        f"The costliest error, at {ap_lost[cause]:.3f} of val AP50, is {remedy}.",
    )
