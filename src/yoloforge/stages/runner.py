"""How every script in pipeline/ starts its stage."""

from collections.abc import Callable

from yoloforge import console
from yoloforge.project import Project


def run_stage(stage: Callable[[Project], None]) -> None:
    with console.plain_errors():
        stage(Project())
