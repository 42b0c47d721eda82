"""What to do next, in plain words. It is drawn from train and val, and never from test."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from yoloforge.data.audit.repair import narrow_side
from yoloforge.data.shards import Split
from yoloforge.errors import few
from yoloforge.evaluation.label_issues import LIKELY, Suspect

Step = tuple[float, str]
"""A rough guess at the AP50 to be gained, which only orders the steps, and the advice."""

_MOST_STEPS, _WORTH_DOING = 4, 0.01
_SMALL_PX, _ENOUGH_BOXES = 16, 10
_WIDE_INTERVAL, _LEARNT = 0.1, 0.5
_MENDABLE = 1 / 3
"""A general remedy undoes only some of a cause's errors, so more particular advice goes first."""
_REMEDIES = {
    "class": "objects given the wrong class. Add examples of the classes that are confused{pair}",
    "location": "loose boxes. Raise model.resolution, or train for more epochs",
    "both": "boxes that are wrong in class and place. Train for more epochs, or a wider model",
    "duplicate": "objects found twice. Train for more epochs",
    "background": "detections where there is no label. Label any that are real objects, and add "
    "images of the rest as background",
    "missed": "objects that are never found. Train for more epochs, or add images like theirs",
}


def next_steps(
    val: Mapping[str, Any],
    splits: Mapping[str, Split],
    suspects: Sequence[Suspect],
    resolution: int,
) -> list[str]:
    """`val` is that split's part of errors.json."""
    if not val["hits"] + val["misses"]:
        return ["Add labelled images to val. Without them, nothing can be said of this model."]
    steps = [
        *_train_more(val),
        *_mend_labels(val, suspects),
        *_add_images(val, splits["train"]),
        *_raise_resolution(val, splits["val"], resolution),
        _dearest_cause(val),
    ]
    texts = [text for gain, text in sorted(steps, reverse=True) if gain >= _WORTH_DOING]
    low, high = val["intervals"]["ap"]
    if high - low > _WIDE_INTERVAL:
        texts[_MOST_STEPS - 1 :] = [
            f"Add images to val. With {len(splits['val']):,}, its AP could be anywhere from "
            f"{low:.2f} to {high:.2f}, which hides most changes."
        ]
    return texts[:_MOST_STEPS] or ["Nothing stands out: no cause costs 0.01 of AP50 on val."]


def _train_more(val: Mapping[str, Any]) -> Iterator[Step]:
    scores = [own["ap50"] for own in val["classes"].values() if own["ap50"] is not None]
    if (best := max(scores)) < _LEARNT:
        yield (
            1,
            f"Train for longer: no class has a val AP50 over {best:.2f} yet. Raise train.epochs, "
            "or start from a pretrained model.backbone or model.weights.",
        )


def _mend_labels(val: Mapping[str, Any], suspects: Sequence[Suspect]) -> Iterator[Step]:
    if likely := [suspect for suspect in suspects if suspect["score"] >= LIKELY]:
        kinds = Counter(suspect["kind"] for suspect in likely).most_common()
        splits = sorted({suspect["split"] for suspect in likely})
        in_val = sum(suspect["split"] == "val" for suspect in likely)
        more = "" if "train" in splits else " Set inspect.folds to 3 to check train as well."
        yield (
            max(in_val / (val["hits"] + val["misses"]) / 2, _WORTH_DOING),
            f"Check the labels. In {' and '.join(splits)}, {len(likely):,} look wrong "
            f"({', '.join(f'{count:,} {kind}' for kind, count in kinds)}). "
            f"Review them under Suspects in `yoloforge view`.{more}",
        )


def _add_images(val: Mapping[str, Any], train: Split) -> Iterator[Step]:
    """Of the classes that are short of boxes, and trail by more than their uncertainty."""
    scored = {name: own for name, own in val["classes"].items() if own["ap50"] is not None}
    mean = np.mean([own["ap50"] for own in scored.values()])
    boxes = Counter(label.name for labels in train.labels for label in labels if not label.crowd)
    scarce = [name for name in scored if boxes[name] < boxes.total() / len(scored)]
    weak = [name for name in scarce if scored[name]["intervals"]["ap50"][1] < mean]
    if weak := sorted(weak, key=lambda name: scored[name]["ap50"])[:3]:
        named = [
            f"{n} (AP50 {scored[n]['ap50']:.2f}, from {boxes[n]:,} training boxes)" for n in weak
        ]
        yield (
            sum(mean - scored[name]["ap50"] for name in weak) / len(scored),
            f"Add images of {few(named)}. The average class has an AP50 of {mean:.2f} on val.",
        )


def _raise_resolution(val: Mapping[str, Any], split: Split, resolution: int) -> Iterator[Step]:
    """Only where the images have more pixels to give."""
    found: dict[bool, list[bool]] = {True: [], False: []}
    for image in val["images"]:
        size = split.size(image["index"])
        for label in image["labels"]:
            if label["verdict"] != "ignored" and max(size) > resolution:
                is_small = narrow_side(label["box"], size, resolution) < _SMALL_PX
                found[is_small].append(label["verdict"] == "hit")
    if len(small := found[True]) >= _ENOUGH_BOXES:
        ours, others = np.mean(small), np.mean(found[False] or [True])
        beside = f", against {others:.0%} of the others" if found[False] else ""
        yield (
            (others - ours) * len(small) / (val["hits"] + val["misses"]),
            f"Raise model.resolution. At {resolution} px, {len(small):,} val objects are under "
            f"{_SMALL_PX} px across, and {ours:.0%} of those are found{beside}.",
        )


def _dearest_cause(val: Mapping[str, Any]) -> Step:
    cause, error = max(val["errors"].items(), key=lambda pair: pair[1]["ap_lost"])
    cells = (c for c in val["confusion"] if c["label"] != c["detected"] and all(c.values()))
    pair = next((f", such as {c['label']} and {c['detected']}" for c in cells), "")
    remedy = _REMEDIES[cause].format(pair=pair)
    text = f"The dearest error, at {error['ap_lost']:.3f} of val AP50, is {remedy}."
    return _MENDABLE * error["ap_lost"], text
