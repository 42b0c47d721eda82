"""What a person sees: results on stdout, and progress, warnings and errors on stderr."""

import json
import shutil
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from typing import Self, TypeVar

from rich import box
from rich.console import Console
from rich.table import Table

T = TypeVar("T")

# File and class names are the user's text, so nothing is read as markup.
_console = partial(
    Console, markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False
)
_out = _console()
_err = _console(stderr=True)

_REDRAW_S = 0.2
_LONGEST_SILENCE_S = 3
_BAR_WIDTH = 20


def say(text: str) -> None:
    with _status.cleared():
        _out.print(text)


def emit_json(document: object) -> None:
    with _status.cleared():
        print(json.dumps(document, allow_nan=False))


def warn(text: str) -> None:
    with _status.cleared():
        _err.print(f"Warning: {text}", style="yellow")


@cache
def warn_once(text: str) -> None:
    warn(text)


def complain(text: str) -> None:
    with _status.cleared():
        _err.print(text, style="red")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    grid = Table(*header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in grid.columns[1:]:
        column.justify = "right"
    for row in rows:
        grid.add_row(*map(cell, row))
    grid.width = _out.measure(grid, options=_out.options.update_width(1000)).maximum  # cut nothing
    with _status.cleared():
        _out.print(grid)


def cell(value: object) -> str:
    """Format a value for a table, with a dash for one that is undefined."""
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.3f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def ranged(value: float | None, interval: Sequence[float] | None) -> str:
    """Format a score with its interval."""
    return cell(value) + (" ({:.2f} to {:.2f})".format(*interval) if interval else "")


def setting_text(value: object) -> str:
    """Format a setting's value as params.yaml has it."""
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value)


class ProgressBar:
    """The progress of long work, shown for as long as a `with` block lasts.

    Without a total, it shows the time spent. Of nested ones, the innermost is shown.
    """

    def __init__(self, title: str, total: int | None = None) -> None:
        self._title = title
        self._total = total
        self._done = 0
        self._note = ""
        self._began = time.monotonic()
        self._first_advance: tuple[float, int] | None = None
        """Its time and count. The rate is taken from there, so that starting up does not count."""

    def __enter__(self) -> Self:
        _status.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        _status.remove(self)

    def show(self, done: int, note: str = "") -> None:
        if done > self._done and not self._first_advance:
            self._first_advance = time.monotonic(), done
        self._done = done
        self._note = note

    def line(self, *, with_bar: bool) -> str:
        parts = [self._title]
        if self._total and with_bar:
            filled = _BAR_WIDTH * min(self._done, self._total) // self._total
            parts.append(("━" * filled).ljust(_BAR_WIDTH, "·"))
        if self._total:
            parts.append(f"{self._done:,}/{self._total:,}")
        return "  ".join(filter(None, [*parts, self._time(), self._note]))

    def _time(self) -> str:
        now = time.monotonic()
        since, done_then = self._first_advance or (now, self._done)
        if not (self._total and done_then < self._done <= self._total):
            return f"{timedelta(seconds=round(now - self._began))} so far"
        left_s = (self._total - self._done) * (now - since) / (self._done - done_then)
        return f"{timedelta(seconds=round(left_s))} left"


class NoProgress(ProgressBar):
    """A block that shows no progress, since a server waits in it or another program prints."""

    def __init__(self) -> None:
        super().__init__("")

    def line(self, *, with_bar: bool) -> str:
        return ""


def track(items: Iterable[T], title: str, total: int | None) -> Iterator[T]:
    """Yield the items, and show how many are done."""
    with ProgressBar(title, total) as bar:
        for done, item in enumerate(items, 1):
            yield item
            bar.show(done)


class _StatusLine:
    """Shows the innermost `ProgressBar` from a thread, so that even a long import is not silent.

    A terminal or a notebook gets one line, which is drawn over. A log gets a line whenever
    nothing else has been printed for a while.
    """

    def __init__(self) -> None:
        self._bars: list[ProgressBar] = []
        self._lock = threading.RLock()
        self._stop = threading.Event()
        self._drawn_width = 0
        self._printed_at = 0.0

    def add(self, bar: ProgressBar) -> None:
        with self._lock:
            self._bars.append(bar)
            if len(self._bars) == 1:
                self._stop = threading.Event()
                self._printed_at = time.monotonic()
                threading.Thread(target=self._keep_drawing, args=[self._stop], daemon=True).start()

    def remove(self, bar: ProgressBar) -> None:
        with self._lock:
            self._bars.remove(bar)
            if not self._bars:
                self._stop.set()
                self._draw("")

    @contextmanager
    def cleared(self) -> Iterator[None]:
        """Keep the line out of the way of other output."""
        with self._lock:
            self._draw("")
            yield
            self._printed_at = time.monotonic()

    def _keep_drawing(self, stop: threading.Event) -> None:
        while not stop.wait(_REDRAW_S):
            with self._lock:
                if stop.is_set():
                    return
                is_live = _err.is_terminal or _is_notebook()
                line = self._bars[-1].line(with_bar=is_live)
                if is_live:
                    self._draw(line)
                elif line and time.monotonic() - self._printed_at > _LONGEST_SILENCE_S:
                    with self.cleared():
                        _err.print(line)

    def _draw(self, line: str) -> None:
        """Write over the last line. A notebook follows a carriage return, but no escape code."""
        if not (line or self._drawn_width):
            return
        stream = sys.stdout if _is_notebook() else sys.stderr  # which a notebook shows in red
        if not _is_notebook():
            line = line[: shutil.get_terminal_size().columns - 1]
        stream.write(f"\r{line.ljust(self._drawn_width)}" + ("" if line else "\r"))
        stream.flush()
        self._drawn_width = len(line)


def _is_notebook() -> bool:
    return "ipykernel" in sys.modules


_status = _StatusLine()
