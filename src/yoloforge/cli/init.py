"""`init`."""

import json
import shlex
from pathlib import Path
from typing import Any

from yoloforge import console, scaffold
from yoloforge.config import Params
from yoloforge.data.audit import audit
from yoloforge.data.class_folders import class_folders
from yoloforge.errors import YoloforgeError, listing
from yoloforge.params import check_params, parse_assignments, parse_params
from yoloforge.pretrained.agreement import check_start
from yoloforge.pretrained.reading import read_weights
from yoloforge.stages.ingest import show
from yoloforge.training import suggest


def init(folder: Path, data: Path | None, images: Path | None, assignments: list[str]) -> None:
    given = parse_assignments(assignments)
    model = _draft(given).model
    scaffold.refuse_to_overwrite(folder)
    if images and not data:
        raise YoloforgeError("--images needs --data, which says where the labels are")
    paths = {"data.source": data, "data.images": images} if data else {}
    if twice := given.keys() & paths.keys():
        raise YoloforgeError(f"--set {min(twice)}: with --data, use --data and --images for paths")
    paths |= {k: Path(str(given[k])) for k in ("model.weights", "pretrain.source") if given.get(k)}
    located = {key: scaffold.path_from(folder, path) for key, path in paths.items() if path}

    source = read_weights(Path(model.weights)).card if model.weights else None
    settings = (suggest.for_weights(source) if source else {}) | given
    params = _draft(settings)
    if data:
        show(result := audit(data, images, params.data.format))
        settings = suggest.for_data(result.splits["train"], params, settings.keys()) | settings
    else:
        settings = suggest.for_demo(params) | settings

    params = check_params(scaffold.params_with(settings)[1], "--set")
    check_start(params, source)
    if params.pretrain.source:
        class_folders(Path(params.pretrain.source))
    if chosen := [f"{k}: {json.dumps(value)}" for k, value in settings.items() if k not in given]:
        console.say(f"Chosen for this project and machine:{listing(chosen)}")
    if params.model.backbone and not source:
        _announce_download(params.model.backbone)

    scaffold.create_project(folder, scaffold.params_with(settings | located)[0], demo=not data)
    if data and data.is_dir() and not Path(place := located["data.source"]).is_absolute():
        console.say(f"To version the dataset or queue experiments: dvc add {shlex.quote(place)}")
    console.say(f"Made {folder}, with its settings in params.yaml. Next:")
    console.say(f"  cd {shlex.quote(str(folder))} && dvc repro")


def _draft(settings: dict[str, Any]) -> Params:
    """Checks each setting by itself. A batch that is still to be chosen will fit the workers."""
    stand_in = {"train.batch": settings.get("train.workers", 1)}
    return parse_params(scaffold.params_with(stand_in | settings)[1], "--set")


def _announce_download(backbone: str) -> None:
    from yoloforge.models.timm_backbone import feature_indices  # timm takes seconds to load

    feature_indices(backbone)  # refuses a name that cannot be a backbone
    console.say(
        f"The first run will download the pretrained backbone {backbone} from huggingface.co.\n"
        "To train from scratch, with no download, set model.backbone to null in params.yaml."
    )
