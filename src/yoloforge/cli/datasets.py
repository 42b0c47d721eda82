"""`init` and `check`."""

import json
import shlex
from pathlib import Path
from typing import Any

from yoloforge import console, scaffold
from yoloforge.config import FormatName, Params
from yoloforge.data.audit import audit
from yoloforge.data.records import SPLITS
from yoloforge.data.writing import coco_labels
from yoloforge.errors import YoloforgeError, listing
from yoloforge.files import write_json
from yoloforge.params import parse_assignments
from yoloforge.stages.ingest import show


def init(folder: Path, data: Path | None, images: Path | None, assignments: list[str]) -> None:
    settings = parse_assignments(assignments)
    # Checked before the dataset is read. A batch that is still to be chosen will fit the workers.
    stand_in = {"train.batch": settings.get("train.workers", 1)} if data else {}
    _, params = scaffold.params_with(stand_in | settings)
    scaffold.refuse_to_overwrite(folder)
    if data:
        settings = _settings_for(data, images, folder, params, settings)
    elif images:
        raise YoloforgeError("--images needs --data, which says where the labels are")

    scaffold.create_project(folder, scaffold.params_with(settings)[0], demo=not data)
    if data and data.is_dir() and not Path(source := settings["data.source"]).is_absolute():
        console.say(f"To version the dataset or queue experiments: dvc add {shlex.quote(source)}")
    console.say(f"Made {folder}, with its settings in params.yaml. Next:")
    console.say(f"  cd {shlex.quote(str(folder))} && dvc repro")


def _settings_for(
    data: Path, images: Path | None, folder: Path, params: Params, given: dict[str, Any]
) -> dict[str, Any]:
    """Audits the dataset, and adds its paths and what suits it to the user's own settings."""
    # Imported here, since it loads PyTorch, which `check` can do without.
    from yoloforge.training.suggest import suggest

    paths = {"data.source": data, "data.images": images}
    if twice := given.keys() & paths.keys():
        raise YoloforgeError(f"--set {min(twice)}: with --data, use --data and --images for paths")
    located = {key: scaffold.path_from(folder, path) for key, path in paths.items() if path}
    result = audit(data, images, params.data.format)
    show(result)
    suggested = suggest(result.splits["train"], params, given.keys())
    chosen = {key: value for key, value in suggested.items() if key not in given}
    lines = [f"{key}: {json.dumps(value)}" for key, value in chosen.items()]
    console.say(f"Chosen for this data and machine:{listing(lines)}")
    return chosen | given | located


def check(
    path: Path,
    images: Path | None,
    format_name: FormatName | None,
    coco: Path | None,
    as_json: bool,
) -> None:
    outputs = {split: coco / f"{split}.json" for split in SPLITS} if coco else {}
    for output in outputs.values():
        if output.resolve().is_relative_to(path.resolve()):
            raise YoloforgeError(f"--coco {coco} would write into the dataset; use another folder")
        if output.exists() and b'"yoloforge_format"' not in output.read_bytes():
            raise YoloforgeError(f"--coco {coco} would overwrite {output}; use another folder")
    result = audit(path, images, format_name)
    for split, output in outputs.items():
        write_json(output, coco_labels(result, split), indent=None)
    if as_json:
        console.emit_json(result.summary())
        return
    show(result)
    if result.findings:
        console.say("Add --json for every finding.")
    if coco:
        console.say(f"Wrote the mended labels to {coco}.")
    console.say("The dataset is fit to train on. Next: yoloforge init DIR --data ...")
