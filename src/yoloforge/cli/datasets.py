"""`init` and `check`."""

import json
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from yoloforge import console, scaffold
from yoloforge.config import FormatName, ModelParams, Params, fitted
from yoloforge.data.audit import audit
from yoloforge.data.records import SPLITS
from yoloforge.data.writing import coco_labels
from yoloforge.errors import YoloforgeError, listing
from yoloforge.files import write_json
from yoloforge.params import check_params, parse_assignments, parse_params
from yoloforge.stages.ingest import show


def init(folder: Path, data: Path | None, images: Path | None, assignments: list[str]) -> None:
    settings = parse_assignments(assignments)
    # Checked before anything is read. How they go together is checked once the rest is chosen.
    stand_in = {"train.batch": settings.get("train.workers", 1)} if data else {}
    params = parse_params(scaffold.params_with(stand_in | settings)[1], "--set")
    scaffold.refuse_to_overwrite(folder)
    if images and not data:
        raise YoloforgeError("--images needs --data, which says where the labels are")
    if params.model.weights:
        settings = _settings_for_weights(params.model, settings)
        params = parse_params(scaffold.params_with(stand_in | settings)[1], "--set")
    if data:
        settings = _settings_for(data, images, folder, params, settings)
    else:
        settings = _settings_for_demo(params) | settings
    for key in ("model.weights", "pretrain.source"):  # typed from here, and read from the project
        if settings.get(key):
            settings[key] = scaffold.path_from(folder, Path(str(settings[key])))

    text, document = scaffold.params_with(settings)
    model = check_params(document, "--set").model
    if model.backbone and not model.weights:
        _announce_download(model.backbone)
    scaffold.create_project(folder, text, demo=not data)
    if data and data.is_dir() and not Path(source := settings["data.source"]).is_absolute():
        console.say(f"To version the dataset or queue experiments: dvc add {shlex.quote(source)}")
    console.say(f"Made {folder}, with its settings in params.yaml. Next:")
    console.say(f"  cd {shlex.quote(str(folder))} && dvc repro")


def _settings_for_weights(model: ModelParams, given: dict[str, Any]) -> dict[str, Any]:
    """Takes the architecture from the file. A setting of the user's that disagrees is an error."""
    # Imported here, since it loads PyTorch, which `check` can do without.
    from yoloforge.pretrained.reading import check_agreement, fixed_settings, read_weights

    card = read_weights(Path(str(model.weights))).card
    fixed: dict[str, Any] = fixed_settings(card) | {"anchor_free": card.anchor_free}
    taken = {name: value for name, value in fixed.items() if f"model.{name}" not in given}
    check_agreement(replace(model, **taken), card)
    console.say(
        f"{model.weights} is {card.name}, at depth {card.depth:g} and width {card.width:g}."
    )
    searched = {"search.depth": [card.depth], "search.width": [card.width]}
    return {f"model.{name}": value for name, value in taken.items()} | searched | given


def _settings_for_demo(params: Params) -> dict[str, Any]:
    """The demo's sizes and budget are for its own model. Others get the nearest, unbudgeted."""
    model = params.model
    if model.name == ModelParams.name and not (model.is_pretrained or model.anchor_free):
        return {}
    return {
        "model.resolution": fitted(model.resolution, model.name),
        "search.resolution": sorted(
            {fitted(side, model.name) for side in params.search.resolution}
        ),
        "search.max_gflops": None,
    }


def _announce_download(backbone: str) -> None:
    from yoloforge.models.timm_backbone import feature_indices

    feature_indices(backbone)  # refuses a name that cannot be a backbone
    console.say(
        f"The first run will download the pretrained backbone {backbone} from huggingface.co.\n"
        "To train from scratch, with no download, set model.backbone to null in params.yaml."
    )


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
