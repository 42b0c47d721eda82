"""The commands `init` and `upgrade`."""

import shlex
from pathlib import Path
from typing import Any

from yoloforge.errors import YoloforgeError, listing
from yoloforge.project.paths import Project
from yoloforge.project.scaffold import upgrade_project
from yoloforge.utils import console


def init(
    folder: Path, data: Path | None, settings: dict[str, Any], minutes: float | None, paper: bool
) -> None:
    from yoloforge.project.initialise import init_project  # `upgrade` needs no PyTorch

    has_source = data or "data.source" in settings
    for option, key in (("--images", "data.images"), ("--format", "data.format")):
        if key in settings and not has_source:
            raise YoloforgeError(f"{option} needs --data, which says where the labels are")
    init_project(folder, data, settings, minutes, paper=paper)
    move = "" if folder.samefile(".") else f"cd {shlex.quote(str(folder))} && "
    console.say(f"Made {folder}, with its settings in params.yaml. Next:\n  {move}dvc repro")


def upgrade() -> None:
    project = Project()
    changed = list(map(project.relative, upgrade_project(project)))
    if not changed:
        console.say("This project is up to date.")
        return
    console.say(f"Upgraded these files:{listing(changed)}")
    console.say(
        "A new release trains anew. To keep the present model, first commit dvc.lock or run "
        "`yoloforge register`."
    )
    console.say(f"Next: git add {shlex.join(changed)} && dvc repro")
