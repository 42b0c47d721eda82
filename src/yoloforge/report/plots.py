"""Figures as PNG bytes, and pictures as data URLs for a page."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from numpy.typing import NDArray
from PIL import Image

STYLE = matplotlib.rc_context(
    {
        "axes.grid": True,
        "axes.spines.right": False,
        "axes.spines.top": False,
        "axes.titlelocation": "left",
        "font.size": 9,
        "grid.alpha": 0.25,
        "legend.frameon": False,
    }
)
_MOST_POINTS = 5000
_VERDICT_COLOURS = {"better": "#0f9d76", "within noise": "#7b8794", "worse": "#d9480f"}


def png(figure: Figure) -> bytes:
    """Return a figure as the bytes of a PNG file."""
    encoded = io.BytesIO()
    figure.savefig(encoded, format="png", dpi=130)
    return encoded.getvalue()


def data_url(kind: str, encoded: bytes) -> str:
    """Return an image file of a `kind` such as "png" as a data URL."""
    return f"data:image/{kind};base64,{base64.b64encode(encoded).decode()}"


def picture_url(picture: Image.Image, most_side: int) -> str:
    """Shrink a picture in place to `most_side` pixels, and return it as a JPEG data URL."""
    encoded = io.BytesIO()
    picture.thumbnail((most_side, most_side))
    picture.save(encoded, "JPEG", quality=82)
    return data_url("jpeg", encoded.getvalue())


def log_scale(axis: Axis) -> None:
    """Put ticks at 1, 2 and 5 times the powers of ten, as plain numbers."""
    axis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    axis.set_major_formatter("{x:,.8g}")


@STYLE
def anchors_plot(sizes_wh: NDArray[np.float64], document: Mapping[str, Any]) -> bytes:
    """Plot the training boxes' sizes, with each set of anchors in anchors.json over them."""
    figure = Figure((6.4, 5.6), layout="constrained")
    axes = figure.subplots()
    widths, heights = sizes_wh[:: len(sizes_wh) // _MOST_POINTS + 1].T
    axes.scatter(
        widths, heights, s=5, color="#8d99a6", alpha=0.35, linewidths=0, label="training boxes"
    )
    styles: list[dict[str, Any]] = [
        {"marker": "s", "facecolors": "none", "edgecolors": "#d9730d"},
        {"marker": "o", "facecolors": "none", "edgecolors": "#0f9d76"},
        {"marker": "x", "color": "#1c4fd8"},
    ]
    for (name, anchor_set), style in zip(document["sets"].items(), styles, strict=True):
        recall = anchor_set["best_possible_recall"]
        label = f"{name}: mean IoU {anchor_set['mean_iou']:.3f}, best possible recall {recall:.3f}"
        widths, heights = np.reshape(anchor_set["anchors"], (-1, 2)).T
        axes.scatter(widths, heights, s=55, label=label, **style)
    unit = f"px, with the image's long side at {document['resolution']}"
    axes.set(xscale="log", yscale="log", xlabel=f"width ({unit})", ylabel="height")
    axes.set_title("Anchors and box sizes")
    for axis in (axes.xaxis, axes.yaxis):
        log_scale(axis)
    figure.legend(loc="outside lower center")
    return png(figure)


@STYLE
def training_plot(rows: Sequence[Mapping[str, str]]) -> bytes:
    """Plot the losses and val scores of training.csv."""
    figure = Figure((9, 3), layout="constrained")
    panels = {
        "Training loss": {
            "box_loss": "box",
            "objectness_loss": "objectness",
            "class_loss": "class",
        },
        "Score on val": {"val_ap50": "AP50", "val_ap": "AP"},
    }
    both_axes = figure.subplots(1, 2, sharex=True)
    for axes, (title, curves) in zip(both_axes, panels.items(), strict=True):
        for column, label in curves.items():
            known = {int(row["epoch"]): float(row[column]) for row in rows if row[column]}
            axes.plot(list(known), list(known.values()), ".-", label=label)
        axes.set(title=title, xlabel="epoch", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    return png(figure)


@STYLE
def ablation_plot(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """Plot the variants of an ablation's JSON: AP, its difference from the baseline, and cost."""
    figure = Figure((10.5, 1.3 + 0.3 * len(rows)), layout="constrained")
    scores, gaps, times, flops = figure.subplots(1, 4, sharey=True, width_ratios=(3, 3, 1.4, 1.4))
    for y, row in enumerate(rows):
        ap = row["ap"]
        colour = _VERDICT_COLOURS.get(ap.get("verdict"), "#1c4fd8")
        scores.errorbar(ap["mean"], y, xerr=ap["margin"], fmt="o", color=colour, markersize=4)
        scores.plot(ap["by_seed"], [y] * len(ap["by_seed"]), "|", color="black", alpha=0.5)
        if gap := ap.get("difference"):
            gaps.errorbar(gap["mean"], y, xerr=gap["margin"], fmt="o", color=colour, markersize=4)
    scores.axvline(rows[0]["ap"]["mean"], color="#1c4fd8", linewidth=0.8)
    gaps.axvline(0, color="#1c4fd8", linewidth=0.8)
    for axes, key, style in ((times, "seconds", "%.0f"), (flops, "gflops", "%.2g")):
        bars = axes.barh(range(len(rows)), [row[key] for row in rows], 0.6, color="#c5ccd3")
        axes.bar_label(bars, fmt=style, padding=2, fontsize=8)
        axes.margins(x=0.25)
    scores.set_yticks(range(len(rows)), [row["name"] for row in rows], parse_math=False)
    scores.set(title="Val AP: seeds and 95% interval", ylim=(len(rows) - 0.5, -0.5))
    gaps.set(title="Difference from the baseline")
    times.set(title="Training, CPU s")
    flops.set(title="GFLOPs")
    keys = [Line2D([], [], color=c, marker="o", label=name) for name, c in _VERDICT_COLOURS.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=3)
    return png(figure)
