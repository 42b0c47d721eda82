"""Runs a stage as a program, for the scripts in pipeline/."""

import os
import sys
from contextlib import ExitStack, suppress
from importlib import import_module

import psutil

from yoloforge.utils import console
from yoloforge.utils.processes import end_when, run_program


def run_stage(name: str) -> None:
    """Run the stage of that name in the working directory's project, and send its record."""
    if "DVC_STAGE" in os.environ:
        # A DVC that is killed would leave its stage running, and then start it a second time.
        dvc = _starter()
        end_when(lambda: dvc is None or _starter() != dvc)
    run_program(lambda: _run(name))


def _run(name: str) -> None:
    # Imported late, so that Ctrl-C is calm from the start.
    from yoloforge.integrations.mlflow.outbox import Outbox, sending
    from yoloforge.project.paths import Project
    from yoloforge.project.pipeline import stages_of

    project = Project()
    stages = stages_of(project)
    stage = stages[name]
    first, *_, last = stages
    has_backlog = name == first and bool(Outbox(project).waiting())
    with console.ProgressBar(stage.title), ExitStack() as stack:
        if stage.records or has_backlog:
            stack.enter_context(sending(project, announce=has_backlog or name == last))
        import_module(stage.module).run(project)


def _starter() -> int | None:
    """Return the id of the process that started this one, or None if it has gone."""
    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        parent = psutil.Process(os.getppid())
        # DVC starts a stage through `sh -c`, and some shells stay on as its parent.
        words = parent.cmdline()
        is_shell = "-c" in words and sys.argv[0] in words[-1]
        starter = parent.ppid() if is_shell else parent.pid
        return starter if os.getsid(starter) == os.getsid(0) else None
    return None
