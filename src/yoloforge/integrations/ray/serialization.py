"""Sends a function to a new Ray process in a form that loads faster."""

import gc
import pickle
from collections.abc import Callable
from typing import Any

from ray import cloudpickle

RemoteFunction = Callable[[dict[str, Any]], None]
"""A function as Ray Train and Ray Tune take it, whose argument is its config."""


def loaded_without_gc(function: RemoteFunction) -> RemoteFunction:
    """Return a function that unpickles `function` with the garbage collector off, and calls it.

    Unpickling imports PyTorch, whose objects the collector would scan for most of a second.
    """
    pickled = cloudpickle.dumps(function)

    def load_and_run(config: dict[str, Any]) -> None:
        gc.disable()
        try:
            loaded = pickle.loads(pickled)
            if not gc.get_freeze_count():  # freezing again would keep an earlier trial's garbage
                gc.freeze()
        finally:
            gc.enable()
        loaded(config)

    return load_and_run
