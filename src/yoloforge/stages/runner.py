"""How every script in pipeline/ starts its stage."""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from yoloforge.program import run_program
from yoloforge.project import Project

_WATCH_S = 0.5


def run_stage(stage: Callable[[Project], None]) -> None:
    if "DVC_STAGE" in os.environ:
        threading.Thread(target=_end_with_dvc, daemon=True).start()
    run_program(lambda: stage(Project()))


def _end_with_dvc() -> None:
    """A DVC that is killed would leave its stage running, and then start it a second time."""

    def starter() -> int:
        parent = psutil.Process(os.getppid())
        is_shell = "-c" in (words := parent.cmdline()) and sys.argv[0] in words[-1]
        return parent.ppid() if is_shell else parent.pid

    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        dvc = starter()  # which is of another session if DVC died while this was loading
        while starter() == dvc and os.getsid(dvc) == os.getsid(0):
            time.sleep(_WATCH_S)
    os._exit(1)  # a stage can be killed at any moment, and a library might catch a signal
