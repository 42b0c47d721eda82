"""The `pull` and `labels` commands."""

from collections import Counter
from pathlib import Path

from yoloforge.cli.stages import bring_up_to_date
from yoloforge.data.fixes import Fix
from yoloforge.data.label_export import LabelFormat, export_dataset
from yoloforge.data.records import SPLITS
from yoloforge.data.shards import Split
from yoloforge.data.source.guards import refuse_inside_dataset
from yoloforge.errors import YoloforgeError, listing
from yoloforge.integrations.fiftyone.database import fiftyone_database
from yoloforge.project.paths import Project
from yoloforge.utils import console


def pull() -> None:
    """Write the decisions made in the viewer to fixes.yaml, and say what changed."""
    project = Project()
    if not project.viewer_database.exists():
        raise YoloforgeError(
            "there is nothing to pull; tag or edit labels in `yoloforge view` first"
        )
    with fiftyone_database(project.viewer_database):
        from yoloforge.integrations.fiftyone import pulling

        added, removed = pulling.pull(project)
    if added:
        console.table(["fixes", "count"], sorted(Counter(map(_kind, added)).items()))
    if removed:
        console.say(f"Taken back:{listing([fix.line() for fix in removed])}")
    console.say(
        f"Wrote {project.fixes}. Next: git add {project.fixes} && dvc repro"
        if added or removed
        else "There is nothing new to pull. In `yoloforge view`, tag a suspect `accept`, "
        "tag a label or an image `drop`, or edit a label."
    )


def _kind(fix: Fix) -> str:
    if fix.was:
        return "labels changed" if fix.now else "labels removed"
    return "labels added" if fix.now else "images dropped"


def export_labels(out: Path, label_format: LabelFormat) -> None:
    """Write the ingested dataset, with its repairs and fixes, as a COCO or YOLO folder."""
    project = Project()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise YoloforgeError(f"{out} is not empty; give a new folder")
    refuse_inside_dataset(out, project.params.data, "the folder")
    bring_up_to_date("ingest")
    splits = [split for name in SPLITS if len(split := Split(project.dataset, name))]
    export_dataset(splits, label_format, out)
    crowds = sum(label.crowd for split in splits for labels in split.labels for label in labels)
    if crowds and label_format == "yolo":
        console.warn(f"YOLO has no crowd or difficult boxes, so {crowds:,} of them are left out")
    console.say(f"Wrote {sum(map(len, splits)):,} images and their repaired labels to {out}.")
