"""The command `check`."""

from pathlib import Path
from typing import Any

from yoloforge import api
from yoloforge.data.audit.auditor import Audit
from yoloforge.data.audit.display import show_audit
from yoloforge.data.records import SPLITS
from yoloforge.data.shard_writer import coco_labels
from yoloforge.data.source.guards import refuse_edited, refuse_inside_dataset, write_sealed
from yoloforge.utils import console


def check(path: Path, settings: dict[str, Any], coco: Path | None, as_json: bool) -> None:
    if coco:
        refuse_inside_dataset(coco, api.dataset_params(path, settings).data, "--coco")
    dataset = api.check(path, settings=settings).audit
    if coco:
        _write_labels(dataset, coco)
    if as_json:
        console.emit_json(dataset.summary())
        return
    show_audit(dataset)
    if dataset.findings:
        console.say("Add --json for every finding.")
    if coco:
        console.say(f"Wrote the repaired labels to {coco}.")
    console.say("The dataset is fit to train on. Next: yoloforge init DIR --data ...")


def _write_labels(dataset: Audit, folder: Path) -> None:
    """Write every split's COCO file, or none if one of them has been edited."""
    files = {folder / f"{name}.json": coco_labels(dataset, name) for name in SPLITS}
    for file, labels in files.items():
        refuse_edited(file, labels, "--coco")
    for file, labels in files.items():
        write_sealed(file, labels)
