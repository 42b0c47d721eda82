"""How every script in pipeline/ starts its stage."""

import os
import sys
from contextlib import suppress
from importlib import import_module

import psutil

from yoloforge.utils.processes import end_when, run_program


def run_stage(name: str) -> None:
    """Runs `yoloforge.stages.NAME`. It is loaded late, so that Ctrl-C is calm from the start."""

    def work() -> None:
        from yoloforge.project.paths import Project

        import_module(f"{__package__}.{name}").run(Project())

    if "DVC_STAGE" in os.environ:
        # A DVC that is killed would leave its stage running, and then start it a second time.
        dvc = _starter()
        end_when(lambda: dvc is None or _starter() != dvc)
    run_program(work)


def _starter() -> int | None:
    """The process that started this one, unless that has gone and another session's took over."""
    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        parent = psutil.Process(os.getppid())
        # DVC starts a stage through `sh -c`, and some shells stay on as its parent.
        is_shell = "-c" in (words := parent.cmdline()) and sys.argv[0] in words[-1]
        starter = parent.ppid() if is_shell else parent.pid
        return starter if os.getsid(starter) == os.getsid(0) else None
    return None
