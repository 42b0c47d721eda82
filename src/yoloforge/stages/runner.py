"""How every script in pipeline/ starts its stage."""

from collections.abc import Callable

from yoloforge.program import run_program
from yoloforge.project import Project


def run_stage(stage: Callable[[Project], None]) -> None:
    run_program(lambda: stage(Project()))
