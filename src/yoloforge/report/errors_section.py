"""The report's sections on the model's errors, and on the labels that it doubts."""

from collections.abc import Iterator, Mapping
from typing import Any

from matplotlib.figure import Figure

from yoloforge.data.shards import Split
from yoloforge.evaluation.error_causes import CAUSES
from yoloforge.evaluation.label_issues import KINDS, LIKELY, Suspect
from yoloforge.evaluation.verdicts import JudgedBox, JudgedImage
from yoloforge.report.pictures import Mark, label_marks, panel
from yoloforge.report.plots import STYLE, data_url, png

COLOURS = ("#1c4fd8", "#d9730d", "#0f9d76", "#c2255c", "#7048e8", "#8a6d3b", "#1098ad", "#74b816")

_WORST_IMAGES, _CROPS, _MOST_IN_MATRIX = 6, 5, 16


def errors_section(errors: Mapping[str, Any], splits: Mapping[str, Split]) -> dict[str, Any]:
    """Pictures are from val where it has objects, since that is the split to act on."""
    judged = {name: own for name, own in errors["splits"].items() if own["hits"] + own["misses"]}
    shown = next(iter(judged), None)
    images: list[JudgedImage] = judged[shown]["images"] if shown else []
    wrong = [image for image in images if image["misses"] or image["false_alarms"]]
    classes = judged[shown]["classes"] if shown else {}
    weakest = sorted(
        (c for c in classes if classes[c]["ap"] is not None), key=lambda c: classes[c]["ap"]
    )
    colours = dict(zip(weakest, COLOURS, strict=False))
    return {
        "judged": judged,
        "shown": shown,
        "crops": {cause: list(_crops(splits[shown], wrong, cause)) for cause in CAUSES if shown},
        "worst": [_whole(splits[shown], image) for image in wrong[:_WORST_IMAGES] if shown],
        "matrices": {
            name: _matrix(own["confusion"], list(own["classes"])) for name, own in judged.items()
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
    boxes = [*image["detections"], *(box for box in image["labels"] if box["verdict"] != "hit")]
    marks = [_mark(box, is_captioned="cause" in box) for box in boxes]
    return {
        **image,
        "panel": panel(split, image["index"], sorted(marks, key=lambda m: m.is_captioned)),
    }


def _crops(split: Split, images: list[JudgedImage], cause: str) -> Iterator[dict[str, Any]]:
    """The surest false alarms, or the largest misses, and one at most from each image."""

    def rank(box: JudgedBox) -> float:
        x1, y1, x2, y2 = box["box"]
        return box.get("score", (x2 - x1) * (y2 - y1))

    examples = [
        (max(own, key=rank), image)
        for image in images
        for boxes in [image["labels"] if cause == "missed" else image["detections"]]
        if (own := [box for box in boxes if box.get("cause") == cause])
    ]
    for box, image in sorted(examples, key=lambda pair: -rank(pair[0]))[:_CROPS]:
        marks = label_marks(split, image["index"])
        if "other" in box:
            marks.append(marks.pop(box["other"])._replace(is_captioned=True))
        yield panel(split, image["index"], [*marks, _mark(box, is_captioned=True)], box["box"])


def _matrix(cells: list[dict[str, Any]], classes: list[str]) -> dict[str, Any]:
    """Of the classes with the most errors, if there are too many to show."""
    counts = {(cell["label"], cell["detected"]): cell["count"] for cell in cells}
    wrong_first = sorted(counts, key=lambda pair: pair[0] == pair[1])
    named = list(dict.fromkeys(name for pair in wrong_first for name in pair if name))
    names = [name for name in classes if name in named[:_MOST_IN_MATRIX]]
    rows = {
        label: [counts.get((label, seen), 0) for seen in [*names, None]] for label in [*names, None]
    }
    return {"names": names, "rows": rows, "is_part": len(named) > len(names)}


@STYLE
def _curves_plot(judged: Mapping[str, Any], colours: Mapping[str, str]) -> bytes:
    """Class names stay out of it, since the plot's font may not have their letters."""
    figure = Figure((4.5 * len(judged), 3.1), layout="constrained")
    (row,) = figure.subplots(1, len(judged), sharey=True, squeeze=False)
    for axes, (split, own) in zip(row, judged.items(), strict=True):
        for name, curve in sorted(own["curves"].items(), key=lambda pair: pair[0] in colours):
            recalls = [step / 100 for step in range(len(curve))]
            axes.plot(recalls, curve, color=colours.get(name, "#c5ccd3"), linewidth=1.3)
        precision = own["hits"] / max(1, own["hits"] + own["false_alarms"])
        recall = own["hits"] / (own["hits"] + own["misses"])
        axes.plot(recall, precision, "ko", label="all classes, at the threshold")
        axes.set(title=f"{split}, at IoU 0.5", xlabel="recall", xlim=(0, 1.01), ylim=(0, 1.02))
    row[0].set_ylabel("precision")
    row[0].legend(loc="lower left")
    return png(figure)


def _suspects(suspects: list[Suspect], splits: Mapping[str, Split]) -> dict[str, Any]:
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
