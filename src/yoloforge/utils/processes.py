"""How a command or a stage runs as a program."""

import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from yoloforge.errors import YoloforgeError
from yoloforge.utils import console
from yoloforge.utils.libraries import quiet_libraries

_WATCH_S = 0.5


def run_program(work: Callable[[], object]) -> None:
    """Ends with a message, not a traceback, on a failure that the user can mend."""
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
    """Ends the program from a thread, which watches until `unless` is set.

    It does so at once, since a library might catch a signal, and all work survives a kill.
    """
    called_off = unless or threading.Event()

    def watch() -> None:
        while not has_come():
            if called_off.wait(_WATCH_S):
                return
        if complaint:
            console.complain(f"Error: {complaint}")
        os._exit(1)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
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
