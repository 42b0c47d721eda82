"""What a person sees: results on stdout, and progress, warnings and errors on stderr."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import TypeVar

from rich import box, progress
from rich.console import Console
from rich.table import Table

T = TypeVar("T")

# File and class names are the user's text, so nothing is read as markup.
_out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
_err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_LOG_EVERY_S = 15


def say(text: str) -> None:
    _out.print(text)


def emit_json(document: object) -> None:
    print(json.dumps(document, allow_nan=False))


def warn(text: str) -> None:
    _err.print(f"Warning: {text}", style="yellow")


@cache
def warn_once(text: str) -> None:
    warn(text)


def complain(text: str) -> None:
    _err.print(text, style="red")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    grid = Table(*header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in grid.columns[1:]:
        column.justify = "right"
    for row in rows:
        grid.add_row(*map(cell, row))
    grid.width = _out.measure(grid, options=_out.options.update_width(1000)).maximum  # cut nothing
    _out.print(grid)


def cell(value: object) -> str:
    """A value as tables show it, with a dash for one that is undefined."""
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.3f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def ranged(value: float | None, interval: Sequence[float] | None) -> str:
    return cell(value) + (" ({:.2f} to {:.2f})".format(*interval) if interval else "")


def setting_text(value: object) -> str:
    """A setting's value, as params.yaml has it."""
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value)


class ProgressBar:
    """Progress of long work: a bar on a terminal, and a line now and then in a log."""

    def __init__(self, title: str, total: int | None) -> None:
        self._title, self._total = title, total
        self._logged = time.monotonic()
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.fields[note]}", markup=False),
            console=_err,
            transient=True,
            redirect_stdout=False,
            disable=not _err.is_terminal,
        )
        self._task = self._bar.add_task(title, total=total, note="")

    def __enter__(self) -> "ProgressBar":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.live.stop()

    def show(self, done: int, note: str = "") -> None:
        self._bar.update(self._task, completed=done, note=note)
        if self._bar.disable and time.monotonic() - self._logged > _LOG_EVERY_S:
            self._logged = time.monotonic()
            _err.print(f"{self._title} {done}/{self._total or '?'}  {note}".rstrip())


def track(items: Iterable[T], title: str, total: int | None) -> Iterator[T]:
    with ProgressBar(title, total) as bar:
        for done, item in enumerate(items, 1):
            yield item
            bar.show(done)
