"""Work on many images, on all cores."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import joblib

from yoloforge.utils import console
from yoloforge.utils.processes import end_when

T = TypeVar("T")
R = TypeVar("R")

_WORTH_PROCESSES = 2000
"""The number of images past which processes beat threads, despite half a second to start."""
_IMAGES_PER_TASK = 128


def on_all_cores(
    function: Callable[[T], R], items: Sequence[T], title: str, images: int = 0
) -> Iterator[R]:
    """Map a function over items, starting at once and yielding in order.

    `images` is the number of images that they hold, unless each item is one.
    """
    if not items:
        return iter(())
    images = images or len(items)
    is_large = images > _WORTH_PROCESSES
    run = joblib.Parallel(
        n_jobs=-1,
        prefer="processes" if is_large else "threads",
        batch_size=max(1, _IMAGES_PER_TASK * len(items) // images) if is_large else 1,
        return_as="generator",
        initializer=_end_with,
        initargs=(os.getpid(),),
    )
    return console.track(run((function, (item,), {}) for item in items), title, len(items))


def _end_with(parent: int) -> None:
    """End this worker with its parent, or it would wait for work for five minutes."""
    end_when(lambda: os.getppid() != parent)
