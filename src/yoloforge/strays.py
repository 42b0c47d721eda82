"""Files that a user has put in a folder which DVC empties before its stage runs."""

from pathlib import Path

from yoloforge.data.records import SPLITS
from yoloforge.errors import YoloforgeError, listing
from yoloforge.project import Project
from yoloforge.yaml_files import read_yaml


def refuse_to_delete_strays(project: Project) -> None:
    """DVC leaves an output that persists alone, but `ingest` empties the dataset's itself."""
    ours = {*project.paths, *map(project.labels, SPLITS), *map(project.predictions, SPLITS)}
    outputs = (
        out
        for stage in read_yaml(Path("dvc.yaml"))["stages"].values()
        for out in stage.get("outs", ())
    )
    folders = {project.dataset, *(Path(out) for out in outputs if isinstance(out, str))}
    known = {path.parent for path in ours}  # and not those of stages that the user has added
    strays = [
        str(path)
        for folder in sorted(folders & known)
        for path in sorted(folder.rglob("[!.]*"))
        if path.is_file() and path not in ours and not path.match(f"{project.dataset}/*/*.bin")
    ]
    if not strays:
        return
    exports = project.exports.parent
    advice = f"{exports}/ keeps your own files"
    if exports in folders:
        advice += ", once this project has the dvc.yaml and .dvcignore of a new one"
    raise YoloforgeError(
        f"this run would delete these, as DVC owns their folder whole; move them. {advice}:"
        + listing(strays, most=5)
    )
