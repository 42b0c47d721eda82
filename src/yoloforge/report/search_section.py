"""A search's summary as a table and as figures. Trials that were stopped always stand apart."""

import math
from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from yoloforge.report.plots import STYLE, log_scale, png
from yoloforge.utils.console import setting_text

Search = Mapping[str, Any]
Row = Mapping[str, Any]

_BLUE, _GREY, _ORANGE, _GREEN = "#1c4fd8", "#7b8794", "#d9730d", "#0f9d76"
_STOPPED: dict[str, Any] = {"facecolors": "none", "edgecolors": _GREY, "s": 28}
_WINNER: dict[str, Any] = {"marker": "*", "color": _GREEN, "s": 230, "zorder": 3}
_PANELS_IN_A_ROW = 3


def trials_table(search: Search) -> tuple[list[str], list[list[object]]]:
    """Its header and rows. Only trials that trained equally long are ranked against each other."""
    searched, costs = search["searched"], search["costs"]

    def cells(row: Row) -> list[object]:
        return [
            f"{row['trial']}{' baseline' * row['baseline']}",
            *(setting_text(row[name]) for name in searched),
            *(f"{row[name]:,}" for name in (*costs, "epochs")),
            row["ap"],
            "front" if row["front"] and row["status"] == "finished" else row["status"],
        ]

    ranked = sorted(
        search["trials"], key=lambda r: (r["ap"] is None, -r["epochs"], -(r["ap"] or 0))
    )
    names = [name.partition(".")[2] or name.replace("resolution", "px") for name in searched]
    return ["trial", *names, *costs.values(), "epochs", "val AP", ""], list(map(cells, ranked))


@STYLE
def front_plot(search: Search) -> bytes:
    figure, cost = Figure((8.6, 4.6), layout="constrained"), search["cost"]
    axes, (finished, stopped) = figure.subplots(), _by_fate(search)

    def points(rows: Sequence[Row]) -> tuple[list[float], list[float]]:
        return [row[cost] for row in rows], [row["ap"] for row in rows]

    front = sorted((row for row in finished if row["front"]), key=lambda row: row[cost])
    best = front[-1]["ap"]
    axes.scatter(
        *points([r for r in finished if r["status"] == "winner"]), label="winner", **_WINNER
    )
    axes.scatter(
        *points(finished), color=_BLUE, s=30, label=f"finished: epoch {front[0]['epochs']}"
    )
    axes.step(*points(front), where="post", color=_BLUE, linewidth=1, label="Pareto front")
    axes.axhspan(best - search["noise"], best, color=_GREEN, alpha=0.12, label="noise of the best")
    for epoch, marker in zip(sorted({r["epochs"] for r in stopped})[::-1], "osv^", strict=False):
        rows = [row for row in stopped if row["epochs"] == epoch]
        axes.scatter(*points(rows), marker=marker, label=f"stopped at epoch {epoch}", **_STOPPED)
    if baseline := [row for row in finished if row["baseline"]]:
        ring: dict[str, Any] = {"facecolors": "none", "edgecolors": _ORANGE, "s": 260}
        axes.scatter(*points(baseline), label="baseline, unscaled", **ring)
    else:
        axes.axvline(search["baseline_cost"], color=_ORANGE, label="baseline, not scored")
    if (search["budget"] or math.inf) < 3 * max(row[cost] for row in search["trials"]):
        axes.axvline(search["budget"], color="black", linewidth=0.8, linestyle="--", label="budget")
    for row in [*finished, *stopped]:
        place, colour = (row[cost], row["ap"]), _BLUE if row in finished else _GREY
        axes.annotate(row["trial"], place, (7, -11), textcoords="offset points", color=colour)
    _log_scale(axes)
    axes.set(
        title="Val AP against cost, by trial",
        xlabel=f"cost, in {search['costs'][cost]}",
        ylabel="val AP",
    )
    axes.margins(0.08)
    figure.legend(loc="outside right upper", labelspacing=1)
    return png(figure)


@STYLE
def settings_plot(search: Search) -> bytes:
    """The first round is the one moment at which all trials can be compared."""
    finished, stopped = _by_fate(search)
    scored, winner = [*finished, *stopped], next(r for r in finished if r["status"] == "winner")
    names = [n for n in search["searched"] if any(row[n] != winner[n] for row in scored)]
    names, first_end = names or search["searched"], min(row["epochs"] for row in scored)
    lines = math.ceil(len(names) / _PANELS_IN_A_ROW)
    figure = Figure((8.6, 0.6 + 2.6 * lines), layout="constrained")
    panels = figure.subplots(lines, math.ceil(len(names) / lines), sharey=True, squeeze=False)
    for axes, name in zip(panels.flat, names, strict=False):
        values = _places(axes, [row[name] for row in scored])
        if stopped:
            early = [row["history"][first_end - 1]["val_ap"] for row in scored]
            axes.scatter(values, early, label=f"every trial, at epoch {first_end}", **_STOPPED)
        final, label = [row["ap"] for row in finished], f"finished: epoch {winner['epochs']}"
        axes.scatter(values[: len(finished)], final, color=_BLUE, s=30, label=label)
        axes.scatter(values[scored.index(winner)], winner["ap"], label="winner", **_WINNER)
        axes.set(xlabel=name)
        axes.margins(0.12)
    for axes in panels.flat[len(names) :]:
        axes.set_visible(False)
    for axes in panels[:, 0]:
        axes.set(ylabel="val AP")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return png(figure)


def _by_fate(search: Search) -> tuple[list[Row], list[Row]]:
    """The finished trials and the stopped ones."""
    return (
        [row for row in search["trials"] if row["status"] in ("winner", "finished")],
        [row for row in search["trials"] if row["status"] == "stopped"],
    )


def _places(axes: Axes, values: list[Any]) -> list[float]:
    """Where along the axis each value goes. Those that are not numbers are spaced evenly."""
    if {type(value) for value in values} == {float, NoneType}:  # a default, with no place here
        places = iter(_places(axes, [value for value in values if value is not None]))
        return [math.nan if value is None else next(places) for value in values]
    if not all(type(value) in (int, float) for value in values):
        names = sorted(set(map(setting_text, values)))
        axes.set_xticks(range(len(names)), [name[:18] for name in names], parse_math=False)
        return [names.index(setting_text(value)) for value in values]
    if len(distinct := sorted(set(values))) <= 4:
        axes.set_xticks(distinct, map(setting_text, distinct))
    elif 0 < 4 * distinct[0] < distinct[-1]:
        _log_scale(axes)
    return values


def _log_scale(axes: Axes) -> None:
    axes.set_xscale("log")
    log_scale(axes.xaxis)
