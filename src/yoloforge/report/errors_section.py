"""The report's sections on the model's errors, and on the labels that it doubts."""

from collections.abc import Iterator, Mapping
from typing import Any

from matplotlib.figure import Figure

from yoloforge.data.shards import Split
from yoloforge.evaluation.error_causes import CAUSES
from yoloforge.evaluation.errors_document import (
    ConfusionCell,
    ErrorsDocument,
    JudgedBox,
    JudgedImage,
    JudgedSplit,
    Suspect,
    error_count,
    object_count,
)
from yoloforge.evaluation.label_issues import KINDS, LIKELY
from yoloforge.report.pictures import Mark, label_marks, panel
from yoloforge.report.plots import STYLE, data_url, png

COLOURS = ("#1c4fd8", "#d9730d", "#0f9d76", "#c2255c", "#7048e8", "#8a6d3b", "#1098ad", "#74b816")

_WORST_IMAGES = 6
_CROPS = 5
_MOST_IN_MATRIX = 16


def errors_section(errors: ErrorsDocument, splits: Mapping[str, Split]) -> dict[str, Any]:
    """Return what errors.html shows.

    Pictures are from val where it has objects, since that is the split to act on.
    """
    judged = {name: split for name, split in errors["splits"].items() if object_count(split)}
    shown = next(iter(judged), None)
    images = judged[shown]["images"] if shown else []
    wrong = [image for image in images if error_count(image)]
    classes = judged[shown]["classes"] if shown else {}
    aps = {name: scores["ap"] for name, scores in classes.items() if scores["ap"] is not None}
    weakest = sorted(aps, key=lambda name: aps[name])
    colours = dict(zip(weakest, COLOURS, strict=False))
    return {
        "judged": judged,
        "shown": shown,
        "crops": {cause: list(_crops(splits[shown], wrong, cause)) for cause in CAUSES if shown},
        "worst": [_whole(splits[shown], image) for image in wrong[:_WORST_IMAGES] if shown],
        "matrices": {
            name: _matrix(split["confusion"], list(split["classes"]))
            for name, split in judged.items()
        },
        "colours": colours,
        "curves": data_url("png", _curves_plot(judged, colours)) if judged else None,
        "suspects": {
            kind: _suspects([s for s in errors["suspects"] if s["kind"] == kind], splits)
            for kind in KINDS
        },
    }


def _mark(box: JudgedBox, *, is_captioned: bool) -> Mark:
    title = f"{box['label']} {box['score']:.2f}" if "score" in box else box["label"]
    return Mark(box["box"], box["verdict"].replace(" ", "-"), title, is_captioned)


def _whole(split: Split, image: JudgedImage) -> dict[str, Any]:
    """Return an image with a panel of all of it, on which its errors have captions."""
    boxes = [*image["detections"], *(box for box in image["labels"] if box["verdict"] != "hit")]
    marks = [_mark(box, is_captioned="cause" in box) for box in boxes]
    return {
        **image,
        "panel": panel(split, image["index"], sorted(marks, key=lambda m: m.is_captioned)),
    }


def _crops(split: Split, images: list[JudgedImage], cause: str) -> Iterator[dict[str, Any]]:
    """Yield a cause's highest-scoring false alarms or largest misses, at most one per image."""

    def rank(box: JudgedBox) -> float:
        x1, y1, x2, y2 = box["box"]
        return box.get("score", (x2 - x1) * (y2 - y1))

    examples = []
    for image in images:
        boxes = image["labels"] if cause == "missed" else image["detections"]
        with_cause = [box for box in boxes if box.get("cause") == cause]
        if with_cause:
            examples.append((max(with_cause, key=rank), image))
    for box, image in sorted(examples, key=lambda pair: -rank(pair[0]))[:_CROPS]:
        marks = label_marks(split, image["index"])
        if "other" in box:
            marks.append(marks.pop(box["other"])._replace(is_captioned=True))
        yield panel(split, image["index"], [*marks, _mark(box, is_captioned=True)], box["box"])


def _matrix(cells: list[ConfusionCell], classes: list[str]) -> dict[str, Any]:
    """Return the confusion matrix, cut to the classes with the most errors if it is too large."""
    counts = {(cell["label"], cell["detected"]): cell["count"] for cell in cells}
    wrong_first = sorted(counts, key=lambda pair: pair[0] == pair[1])
    named = list(dict.fromkeys(name for pair in wrong_first for name in pair if name))
    names = [name for name in classes if name in named[:_MOST_IN_MATRIX]]
    rows = {
        label: [counts.get((label, seen), 0) for seen in [*names, None]] for label in [*names, None]
    }
    return {"names": names, "rows": rows, "is_part": len(named) > len(names)}


@STYLE
def _curves_plot(judged: Mapping[str, JudgedSplit], colours: Mapping[str, str]) -> bytes:
    """Plot each split's precision-recall curves.

    Class names stay out of it, since the plot's font may not have their letters.
    """
    figure = Figure((4.5 * len(judged), 3.1), layout="constrained")
    (row,) = figure.subplots(1, len(judged), sharey=True, squeeze=False)
    for axes, (split_name, split) in zip(row, judged.items(), strict=True):
        for name, curve in sorted(split["curves"].items(), key=lambda pair: pair[0] in colours):
            recalls = [step / 100 for step in range(len(curve))]
            axes.plot(recalls, curve, color=colours.get(name, "#c5ccd3"), linewidth=1.3)
        precision = split["hits"] / max(1, split["hits"] + split["false_alarms"])
        recall = split["hits"] / object_count(split)
        axes.plot(recall, precision, "ko", label="all classes, at the threshold")
        axes.set(title=f"{split_name}, at IoU 0.5", xlabel="recall", xlim=(0, 1.01), ylim=(0, 1.02))
    row[0].set_ylabel("precision")
    row[0].legend(loc="lower left")
    return png(figure)


def _suspects(suspects: list[Suspect], splits: Mapping[str, Split]) -> dict[str, Any]:
    """Return the counts of one kind's suspects, and figures of the likeliest."""
    figures = []
    for suspect in suspects[:_CROPS]:
        split = splits[suspect["split"]]
        index = [image["file_name"] for image in split.images].index(suspect["file"])
        marks = label_marks(split, index)
        if suspect["label"]:
            marks.append(Mark(suspect["box"], "miss", suspect["label"], is_captioned=True))
        if proposed := suspect["proposed"]:
            marks.append(
                Mark(proposed["box"], "proposed", f"{proposed['label']}?", is_captioned=True)
            )
        figures.append({**suspect, "panel": panel(split, index, marks, suspect["box"])})
    likely = sum(suspect["score"] >= LIKELY for suspect in suspects)
    return {"count": len(suspects), "likely": likely, "figures": figures}
