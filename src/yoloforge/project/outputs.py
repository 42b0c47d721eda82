"""Keeps the user's files safe from DVC, which deletes all that is in a folder that it owns.

So dvc.yaml names single files wherever it can. A stage whose files vary must own a folder.
"""

import os
from pathlib import Path

from yoloforge.data.records import SPLITS
from yoloforge.errors import YoloforgeError, listing
from yoloforge.project.paths import Project
from yoloforge.utils.yaml_files import read_yaml


def refuse_to_delete_strays(project: Project) -> None:
    """Stops if a folder that a stage will empty holds a file that no stage wrote."""
    ours = {*project.paths, *map(project.labels, SPLITS), *map(project.predictions, SPLITS)}
    stages = read_yaml(Path("dvc.yaml"))["stages"].values()
    outputs = (Path(out) for own in stages for out in own.get("outs", ()) if isinstance(out, str))
    folders = {project.dataset, *outputs} & {path.parent for path in ours}
    strays = [
        str(path)
        for folder in sorted(folders)
        for path in sorted(folder.rglob("[!.]*"))
        if path.is_file() and path not in ours and not path.match(f"{project.dataset}/*/*.bin")
    ]
    if not strays:
        return
    remedy = "move them"
    if project.exports.parent in folders:
        remedy += ", or copy the dvc.yaml of a new project (`yoloforge init DIR`) over this one's"
    raise YoloforgeError(
        f"this run would delete these, as DVC owns their folder whole; {remedy}:"
        + listing(strays, most=5)
    )


def link_int8(project: Project) -> None:
    """Shows the INT8 file beside the other exports, if there is one.

    DVC cannot track a single file that may be missing, so that lies in a folder of its own.
    """
    link, file = project.exported_int8, project.int8_file
    if link.is_symlink() and not file.exists():
        link.unlink()
    elif file.exists() and link.parent.exists() and not link.exists():
        link.symlink_to(os.path.relpath(file, link.parent))
