"""`init`."""

import json
import shlex
from pathlib import Path
from typing import Any

from yoloforge import console, scaffold
from yoloforge.config import Params
from yoloforge.data.audit import Audit, audit
from yoloforge.data.class_folders import class_folders
from yoloforge.data.tree import is_archive
from yoloforge.errors import YoloforgeError, listing
from yoloforge.params import check_params, parse_assignments, parse_params
from yoloforge.pretrained.agreement import check_start
from yoloforge.pretrained.reading import read_weights
from yoloforge.stages.ingest import show
from yoloforge.training import recipes, suggest
from yoloforge.training.forecast import Pace, Workload
from yoloforge.training.mirrors import mirrored_pair
from yoloforge.training.schedule import Schedule

_MOST_MINUTES = 100_000


def init(
    folder: Path,
    data: Path | None,
    images: Path | None,
    assignments: list[str],
    minutes: float | None,
    paper: bool,
) -> None:
    given = parse_assignments(assignments)
    model = _draft(given).model
    scaffold.refuse_to_overwrite(folder)
    if images and not data:
        raise YoloforgeError("--images needs --data, which says where the labels are")
    if minutes is not None and not (data and 1 <= minutes <= _MOST_MINUTES):
        raise YoloforgeError(f"--minutes needs --data, and a number from 1 to {_MOST_MINUTES:,}")
    if minutes and "train.epochs" in given:
        raise YoloforgeError("--minutes chooses train.epochs; give one or the other")
    if paper and model.anchor_free:
        raise YoloforgeError("--paper: neither paper has a recipe for model.anchor_free")
    paths = {"data.source": data, "data.images": images} if data else {}
    if twice := given.keys() & paths.keys():
        raise YoloforgeError(f"--set {min(twice)}: with --data, use --data and --images for paths")
    paths |= {k: Path(str(given[k])) for k in ("model.weights", "pretrain.source") if given.get(k)}
    located = {key: scaffold.path_from(folder, path) for key, path in paths.items() if path}

    source = read_weights(Path(model.weights)).card if model.weights else None
    own = (suggest.for_weights(source) if source else {}) | given
    own = {"model.backbone": None} | own if paper else own
    here = {key: str(path) for key, path in paths.items() if path}
    dataset = audit(_draft(own | here).data) if data else None
    settings = _choose(dataset, own, minutes, paper)

    params = _checked(settings)
    if dataset:
        show(dataset.at(params.model.resolution))
    check_start(params, source)
    if params.pretrain.source:
        class_folders(Path(params.pretrain.source))
    notes = _download_notes(params.model.backbone) if params.model.backbone and not source else []
    if dataset:
        pace = Pace.measure(params, Workload.of(dataset))
        if minutes:
            settings["train.epochs"] = suggest.epochs_within(minutes, params, pace)
        settings |= (
            suggest.for_length(settings["train.epochs"], params.train.batch, pace.work) | own
        )
        params = _checked(settings)
        notes.append(_time_note(params, pace))
        schedule = Schedule.of(params.train, pace.work.sampler(params).steps)
        if warning := schedule.shortfall(from_detector=bool(source and source.classes)):
            console.warn(warning)
    if chosen := [f"{k}: {json.dumps(value)}" for k, value in settings.items() if k not in given]:
        console.say(f"Chosen for this project and machine:{listing(chosen, most=len(chosen))}")

    scaffold.create_project(folder, scaffold.params_with(settings | located)[0], demo=not data)
    place = located.get("data.source", "")
    if data and (data.is_dir() or is_archive(data)) and not Path(place).is_absolute():
        notes.append(f"To version the dataset or queue experiments: dvc add {shlex.quote(place)}")
    console.say("\n".join([*notes, f"Made {folder}, with its settings in params.yaml. Next:"]))
    move = "" if folder.samefile(".") else f"cd {shlex.quote(str(folder))} && "
    console.say(f"  {move}dvc repro")


def _choose(
    dataset: Audit | None, own: dict[str, Any], minutes: float | None, paper: bool
) -> dict[str, Any]:
    """The user's own settings win over the recipe's, and those over the ones for the data."""
    if dataset:
        settings = suggest.for_data(dataset.splits["train"], _draft(own), own.keys(), minutes) | own
    else:
        settings = suggest.for_demo(_draft(own)) | own
    if paper:
        params = _draft(settings)
        settings |= recipes.published(params.model, params.train.batch) | own
    if dataset and "train.augment.flip" not in own and (pair := mirrored_pair(dataset.classes)):
        console.say(f"Flipping is off, since it would turn {pair[0]!r} into {pair[1]!r}.")
        settings["train.augment.flip"] = 0.0
    return settings


def _draft(settings: dict[str, Any]) -> Params:
    """Checks each setting by itself. A batch that is still to be chosen will fit the workers."""
    workers = settings.get("train.workers")
    stand_in = {"train.batch": workers} if isinstance(workers, int) and workers > 0 else {}
    return parse_params(scaffold.params_with(stand_in | settings)[1], "--set")


def _checked(settings: dict[str, Any]) -> Params:
    return check_params(scaffold.params_with(settings)[1], "--set")


def _download_notes(backbone: str) -> list[str]:
    from yoloforge.models.timm_backbone import feature_indices  # timm takes seconds to load

    feature_indices(backbone)  # refuses a name that cannot be a backbone
    return [
        f"The first run will download the pretrained backbone {backbone} from huggingface.co.",
        "To train from scratch, with no download, set model.backbone to null in params.yaml.",
    ]


def _time_note(params: Params, pace: Pace) -> str:
    minutes = pace.seconds(params) / 60
    length = (
        f"{minutes / 60:,.1f} hours" if minutes > 120 else f"{minutes:.{minutes < 10:d}f} minutes"
    )
    uncounted = {
        "search": params.search.trials,
        "pretraining": params.pretrain.epochs,
        "compiling": params.train.speed.compile,
    }
    extra = "".join(f", plus {name}" for name, is_on in uncounted.items() if is_on)
    return f"Expect a trained model after about {length} on this machine{extra}."
