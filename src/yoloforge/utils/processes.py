"""Sets up a process for our work, as a program or inside a caller's, and ends a program."""

import gc
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from yoloforge.errors import YoloforgeError
from yoloforge.utils import console

_WATCH_S = 0.5
_MLFLOW_SETTINGS = {
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the outbox tries again, and keeps nobody waiting
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def run_program(work: Callable[[], object]) -> None:
    """Run a command or a stage, which ends with a message on a failure that the user can fix."""
    gc.set_threshold(100_000)  # labels and PyTorch are millions of objects, and no garbage
    try:
        with quiet_libraries():
            work()
    except (YoloforgeError, OSError) as error:
        console.complain(f"Error: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        console.complain("Interrupted.")
        sys.exit(130)
    finally:
        gc.freeze()  # or Python takes a second to collect PyTorch's objects before it exits


def end_when(
    has_come: Callable[[], object], complaint: str = "", unless: threading.Event | None = None
) -> threading.Thread:
    """Start a thread that ends the program when `has_come` holds, unless `unless` is set first.

    It exits at once, since a library might catch a signal, and all work survives a kill.
    """
    called_off = unless or threading.Event()

    def watch() -> None:
        while not has_come():
            if called_off.wait(_WATCH_S):
                return
        if complaint:
            console.complain(f"Error: {complaint}")
        os._exit(1)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    return watcher


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for a block, and put the whole environment back after it."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silence the libraries' chatter, and restore logging, warnings and the environment after."""
    root = logging.getLogger()
    handlers = root.handlers.copy()  # ONNX Runtime's quantiser adds one
    disabled = root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), environment(_MLFLOW_SETTINGS | os.environ):
            yield
    finally:
        logging.disable(disabled)
        root.handlers[:] = handlers
