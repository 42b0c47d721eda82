"""Keeps the user's files safe in the folders that a stage owns whole, and so empties."""

import os
import shutil

from yoloforge.data.records import SPLITS
from yoloforge.errors import YoloforgeError, listing
from yoloforge.project.paths import Project
from yoloforge.project.pipeline import Stage, stages_of


def refuse_to_delete_strays(project: Project) -> None:
    """Raise if a folder that a stage will empty holds a file that no stage wrote."""
    known = {*project.paths, *map(project.labels, SPLITS)}
    known.update(project.dataset.glob("*/*.bin"))
    outputs = {path for stage in stages_of(project).values() for path in stage.outs}
    strays = [
        str(path)
        for folder in sorted(outputs - {project.fingerprints})
        for path in sorted(folder.rglob("[!.]*"))
        if path.is_file() and path not in known
    ]
    if strays:
        raise YoloforgeError(
            "this run would delete these, as DVC owns their folder whole; move them:"
            + listing(strays, most=5)
        )


def remove_outputs(stage: Stage) -> None:
    """Delete a stage's outputs, as DVC does before it runs the stage."""
    for path in () if stage.persists else stage.outs:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def link_int8(project: Project) -> None:
    """Show the INT8 file beside the other exports, if there is one.

    DVC cannot track a single file that may be missing, so that lies in a folder of its own.
    """
    link = project.exported_int8
    file = project.int8_file
    if link.is_symlink() and not file.exists():
        link.unlink()
    elif file.exists() and link.parent.exists() and not link.exists():
        link.symlink_to(os.path.relpath(file, link.parent))
