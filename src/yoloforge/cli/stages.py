"""Runs the first stages, for the commands that need their outputs."""

import os
import subprocess
import sys
from pathlib import Path

from yoloforge.errors import YoloforgeError
from yoloforge.utils import console


def bring_up_to_date(stage: str) -> None:
    """Run `dvc repro` for a stage, with this environment's Python."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    command = [sys.executable, "-m", "dvc", "repro", "--quiet", stage]
    with console.NoProgress():
        done = subprocess.run(command, env=os.environ | {"PATH": path})
    if done.returncode:
        raise YoloforgeError(f"the first stages failed; `dvc repro {stage}` says why")
