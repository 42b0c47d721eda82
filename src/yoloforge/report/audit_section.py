"""The report's section on the data: its balance, its boxes, and its findings in pictures."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from yoloforge.data.audit.repair import SMALL_PX, narrow_side
from yoloforge.data.shards import Split
from yoloforge.report.pictures import Mark, label_marks, panel
from yoloforge.report.plots import STYLE, data_url, log_scale, png
from yoloforge.structures.box_formats import Box, Size

_PICTURES = 4
_SHOWN_WHOLE = ("ambiguous_rotation", "resized_image", "rotated_labels")
_SPLIT_COLOURS = {"train": "#1c4fd8", "val": "#0f9d76", "test": "#d9730d"}


def audit_section(
    audit: dict[str, Any], by_name: Mapping[str, Split], resolution: int
) -> dict[str, Any]:
    """Return what audit.html shows. `resolution` is that of the model."""
    splits = [split for split in by_name.values() if len(split)]
    first = splits[0].name
    objects = {split.name: _objects(split) for split in splits}
    class_counts = {split: Counter(name for name, _, _ in objects[split]) for split in objects}
    sides = {
        split: [narrow_side(box, size, resolution) for _, box, size in objects[split]]
        for split in objects
    }
    return audit | {
        "splits": {name: audit["splits"][name] for name in class_counts},
        "kinds": _findings_by_kind(audit["findings"], splits),
        "balance": {
            name: [counts[name] for counts in class_counts.values()]
            for name in sorted(audit["classes"], key=lambda name: -class_counts[first][name])
        },
        "small": {"px": SMALL_PX, "boxes": sum(side < SMALL_PX for side in sides[first])},
        "plot": data_url("png", _boxes_plot(sides, objects[first], resolution)),
    }


def _findings_by_kind(
    findings: list[dict[str, Any]], splits: list[Split]
) -> dict[str, dict[str, list[Any]]]:
    """Return each kind's findings, and figures of the first few that a picture can show."""
    images = {e["file_name"]: (s, index) for s in splits for index, e in enumerate(s.images)}
    kinds: dict[str, dict[str, list[Any]]] = defaultdict(lambda: {"findings": [], "figures": []})
    for finding in findings:
        kind = kinds[finding["kind"]]
        kind["findings"].append(finding)
        box = finding.get("box")
        files = [file for file in (finding["file"], finding.get("other")) if file in images]
        is_visible = box or "other" in finding or finding["kind"] in _SHOWN_WHOLE
        if files and is_visible and len(kind["figures"]) < _PICTURES:
            doubted = [Mark(box, "false-alarm", finding["message"])] if box else []
            panels = [panel(*images[f], label_marks(*images[f]) + doubted, box) for f in files]
            kind["figures"].append(finding | {"panels": panels})
    return kinds


def _objects(split: Split) -> list[tuple[str, Box, Size]]:
    """Return the class, the box and the image's size of each label that is no crowd."""
    return [
        (label.name, label.box, split.size(index))
        for index, labels in enumerate(split.labels)
        for label in labels
        if not label.crowd
    ]


@STYLE
def _boxes_plot(
    sides: dict[str, list[float]], objects: list[tuple[str, Box, Size]], resolution: int
) -> bytes:
    """Plot each split's box sizes, and the centres of the first split's `objects`."""
    figure = Figure((9, 3.2), layout="constrained")
    sizes, positions = figure.subplots(1, 2, width_ratios=(1.5, 1))
    bins = np.geomspace(1, resolution, 33)
    for name, values in sides.items():
        if values:
            shares = 100 * np.histogram(np.clip(values, 1, resolution), bins)[0] / len(values)
            sizes.stairs(shares, bins, label=name, color=_SPLIT_COLOURS[name], linewidth=1.4)
    sizes.axvspan(1, SMALL_PX, color="#ff5470", alpha=0.1, linewidth=0, label="too small")
    sizes.set(
        title="Box sizes", xscale="log", xlim=(1, resolution), ylabel="% of the split's boxes"
    )
    sizes.set_xlabel(f"narrower side, in px of the {resolution} px input")
    log_scale(sizes.xaxis)
    sizes.legend()

    centres = np.array([((b[0] + b[2]) / 2 / w, (b[1] + b[3]) / 2 / h) for _, b, (w, h) in objects])
    *_, mesh = positions.hist2d(*centres.T, bins=20, range=[[0, 1], [0, 1]], cmap="Blues")
    positions.set(title=f"Box centres in {next(iter(sides))}", ylim=(1, 0), aspect=1)
    positions.set(xlabel="share of the width", ylabel="share of the height")
    positions.grid(False)
    figure.colorbar(mesh, label="boxes")
    return png(figure)
