"""A search's summary as a table and as figures. Trials that were stopped always stand apart."""

import math
from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from yoloforge.project.search_summary import SearchSummary
from yoloforge.report.plots import STYLE, log_scale, png
from yoloforge.utils.console import setting_text

_TrialRow = Mapping[str, Any]
"""One of the summary's trials."""

_BLUE, _GREY, _ORANGE, _GREEN = "#1c4fd8", "#7b8794", "#d9730d", "#0f9d76"
_STOPPED: dict[str, Any] = {"facecolors": "none", "edgecolors": _GREY, "s": 28}
_WINNER: dict[str, Any] = {"marker": "*", "color": _GREEN, "s": 230, "zorder": 3}
_PANELS_IN_A_ROW = 3


def trials_table(search: SearchSummary) -> tuple[list[str], list[list[object]]]:
    """Return the header and the rows of a table of trials.

    Only trials that trained equally long are ranked against each other.
    """
    searched = search["searched"]
    costs = search["costs"]

    def cells(row: _TrialRow) -> list[object]:
        return [
            f"{row['trial']} baseline" if row["baseline"] else str(row["trial"]),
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
def front_plot(search: SearchSummary) -> bytes:
    """Plot each trial's val AP against its cost, with the Pareto front."""
    figure = Figure((8.6, 4.6), layout="constrained")
    axes = figure.subplots()
    cost = search["cost"]
    finished, stopped = _finished_and_stopped(search)

    def points(rows: Sequence[_TrialRow]) -> tuple[list[float], list[float]]:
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
    baseline = [row for row in finished if row["baseline"]]
    if baseline:
        ring: dict[str, Any] = {"facecolors": "none", "edgecolors": _ORANGE, "s": 260}
        axes.scatter(*points(baseline), label="baseline, unscaled", **ring)
    else:
        axes.axvline(search["baseline_cost"], color=_ORANGE, label="baseline, not scored")
    budget = search["budget"] or math.inf
    if budget < 3 * max(row[cost] for row in search["trials"]):
        axes.axvline(budget, color="black", linewidth=0.8, linestyle="--", label="budget")
    for row in [*finished, *stopped]:
        point = row[cost], row["ap"]
        colour = _BLUE if row in finished else _GREY
        axes.annotate(row["trial"], point, (7, -11), textcoords="offset points", color=colour)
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
def settings_plot(search: SearchSummary) -> bytes:
    """Plot val AP against each searched setting, at the end and after the first round.

    The first round is the one moment at which all trials can be compared.
    """
    finished, stopped = _finished_and_stopped(search)
    scored = [*finished, *stopped]
    winner = next(row for row in finished if row["status"] == "winner")
    names = [n for n in search["searched"] if any(row[n] != winner[n] for row in scored)]
    names = names or search["searched"]
    first_end = min(row["epochs"] for row in scored)
    lines = math.ceil(len(names) / _PANELS_IN_A_ROW)
    figure = Figure((8.6, 0.6 + 2.6 * lines), layout="constrained")
    panels = figure.subplots(lines, math.ceil(len(names) / lines), sharey=True, squeeze=False)
    for axes, name in zip(panels.flat, names, strict=False):
        values = _x_positions(axes, [row[name] for row in scored])
        if stopped:
            early = [row["history"][first_end - 1]["val_ap"] for row in scored]
            axes.scatter(values, early, label=f"every trial, at epoch {first_end}", **_STOPPED)
        final = [row["ap"] for row in finished]
        label = f"finished: epoch {winner['epochs']}"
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


def _finished_and_stopped(search: SearchSummary) -> tuple[list[_TrialRow], list[_TrialRow]]:
    return (
        [row for row in search["trials"] if row["status"] in ("winner", "finished")],
        [row for row in search["trials"] if row["status"] == "stopped"],
    )


def _x_positions(axes: Axes, values: list[Any]) -> list[float]:
    """Set the x axis's ticks, and return each value's position. Non-numbers are spaced evenly."""
    if {type(value) for value in values} == {float, NoneType}:
        # None stands for a default, which has no position among the numbers.
        positions = iter(_x_positions(axes, [value for value in values if value is not None]))
        return [math.nan if value is None else next(positions) for value in values]
    if not all(type(value) in (int, float) for value in values):
        names = sorted(set(map(setting_text, values)))
        axes.set_xticks(range(len(names)), [name[:18] for name in names], parse_math=False)
        return [names.index(setting_text(value)) for value in values]
    distinct = sorted(set(values))
    if len(distinct) <= 4:
        axes.set_xticks(distinct, map(setting_text, distinct))
    elif 0 < 4 * distinct[0] < distinct[-1]:
        _log_scale(axes)
    return values


def _log_scale(axes: Axes) -> None:
    axes.set_xscale("log")
    log_scale(axes.xaxis)
