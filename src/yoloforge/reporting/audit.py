"""The report's section on the data: its balance, its boxes, and its findings in pictures."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from yoloforge.data.mending import SMALL_PX, narrow_side
from yoloforge.data.records import SPLITS, Box, Size
from yoloforge.data.store import Split
from yoloforge.files import read_json
from yoloforge.project import Project
from yoloforge.reporting.plots import STYLE, data_url, log_scale, picture_url, png

_PICTURES, _PICTURE_SIDE = 4, 360
_LEAST_WINDOW_PX = 96
_SHOWN_WHOLE = ("ambiguous_rotation", "resized_image", "rotated_labels")
_SPLIT_COLOURS = {"train": "#1c4fd8", "val": "#0f9d76", "test": "#d9730d"}


def audit_section(project: Project, resolution: int) -> dict[str, Any]:
    """What audit.html shows. `resolution` is that of the trained model."""
    audit, splits = read_json(project.audit), [Split(project.dataset, name) for name in SPLITS]
    places = {e["file_name"]: (s, index) for s in splits for index, e in enumerate(s.images)}
    kinds: dict[str, dict[str, list[Any]]] = defaultdict(lambda: {"findings": [], "figures": []})
    for finding in audit["findings"]:
        kind, box = kinds[finding["kind"]], finding.get("box")
        kind["findings"].append(finding)
        files = [file for file in (finding["file"], finding.get("other")) if file in places]
        is_visible = box or "other" in finding or finding["kind"] in _SHOWN_WHOLE
        if files and is_visible and len(kind["figures"]) < _PICTURES:
            panels = [_panel(*places[file], box) for file in files]
            kind["figures"].append(finding | {"panels": panels})

    objects = {split.name: _objects(split) for split in splits}
    counts = {name: Counter(name for name, _, _ in own) for name, own in objects.items()}
    sides = {
        name: [narrow_side(box, size, resolution) for _, box, size in own]
        for name, own in objects.items()
    }
    return audit | {
        "kinds": kinds,
        "balance": {
            name: [counts[split][name] for split in SPLITS]
            for name in sorted(audit["classes"], key=lambda name: -counts["train"][name])
        },
        "small": {"px": SMALL_PX, "boxes": sum(side < SMALL_PX for side in sides["train"])},
        "plot": data_url("png", _boxes_plot(sides, objects["train"], resolution)),
    }


def _objects(split: Split) -> list[tuple[str, Box, Size]]:
    return [
        (label.name, label.box, split.size(index))
        for index, labels in enumerate(split.labels)
        for label in labels
        if not label.crowd
    ]


def _panel(split: Split, index: int, box: Box | None) -> dict[str, Any]:
    """An image with its labels, or as much of it as shows `box` and its surroundings."""
    width, height = across, down = split.size(index)
    x = y = 0
    if box:
        reach = max(2 * (box[2] - box[0]), 2 * (box[3] - box[1]), _LEAST_WINDOW_PX)
        across, down = round(min(width, reach * 4 / 3)), round(min(height, reach))
        x = round(np.clip((box[0] + box[2] - across) / 2, 0, width - across))
        y = round(np.clip((box[1] + box[3] - down) / 2, 0, height - down))
    picture = split.image(index).crop((x, y, x + across, y + down))
    return {
        "file": split.images[index]["file_name"],
        "window": (x, y, across, down),
        "url": picture_url(picture, _PICTURE_SIDE),
        "labels": split.labels[index],
    }


@STYLE
def _boxes_plot(
    sides: dict[str, list[float]], train: list[tuple[str, Box, Size]], resolution: int
) -> bytes:
    figure = Figure((9, 3.2), layout="constrained")
    sizes, places = figure.subplots(1, 2, width_ratios=(1.5, 1))
    bins = np.geomspace(1, resolution, 33)
    for name, own in sides.items():
        if own:
            shares = 100 * np.histogram(np.clip(own, 1, resolution), bins)[0] / len(own)
            sizes.stairs(shares, bins, label=name, color=_SPLIT_COLOURS[name], linewidth=1.4)
    sizes.axvspan(1, SMALL_PX, color="#ff5470", alpha=0.1, linewidth=0, label="too small")
    sizes.set(
        title="Box sizes", xscale="log", xlim=(1, resolution), ylabel="% of the split's boxes"
    )
    sizes.set_xlabel(f"narrower side, in px of the {resolution} px input")
    log_scale(sizes.xaxis)
    sizes.legend()

    centres = np.array([((b[0] + b[2]) / 2 / w, (b[1] + b[3]) / 2 / h) for _, b, (w, h) in train])
    *_, mesh = places.hist2d(*centres.T, bins=20, range=[[0, 1], [0, 1]], cmap="Blues")
    places.set(title="Centres of the training boxes", ylim=(1, 0), aspect=1)
    places.set(xlabel="share of the width", ylabel="share of the height")
    places.grid(False)
    figure.colorbar(mesh, label="boxes")
    return png(figure)
