"""`check`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yoloforge.config.loading import assign, parse_params
from yoloforge.config.schema import Params
from yoloforge.data.audit.auditor import audit
from yoloforge.data.records import SPLITS
from yoloforge.data.shard_writer import coco_labels
from yoloforge.data.source.guards import refuse_edited, refuse_inside_dataset, write_sealed
from yoloforge.errors import YoloforgeError
from yoloforge.stages.ingest import show
from yoloforge.utils import console

_SETTINGS = ("data.format", "data.classes", "data.group", "model.resolution")


def check(
    path: Path, images: Path | None, settings: dict[str, Any], coco: Path | None, as_json: bool
) -> None:
    params = dataset_params(path, images, settings, _SETTINGS)
    if coco:
        refuse_inside_dataset(coco, params.data, "--coco")
    result = audit(params.data).at(params.model.resolution)
    outputs = {coco / f"{name}.json": coco_labels(result, name) for name in SPLITS} if coco else {}
    for output, labels in outputs.items():
        refuse_edited(output, labels, "--coco")
    for output, labels in outputs.items():
        write_sealed(output, labels)
    if as_json:
        console.emit_json(result.summary())
        return
    show(result)
    if result.findings:
        console.say("Add --json for every finding.")
    if coco:
        console.say(f"Wrote the mended labels to {coco}.")
    console.say("The dataset is fit to train on. Next: yoloforge init DIR --data ...")


def dataset_params(
    path: Path, images: Path | None, settings: dict[str, Any], used: Sequence[str]
) -> Params:
    """`used` names the settings that the command has a use for."""
    if strays := [key for key in settings if not key.startswith(tuple(used))]:
        raise YoloforgeError(f"--set {strays[0]}: this command takes only {', '.join(used)}")
    document = {"data": {"source": str(path), "images": images and str(images)}}
    assign(document, settings)
    return parse_params(document, "--set")
