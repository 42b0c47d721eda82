"""`init`."""

import json
import math
import shlex
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yoloforge.config.loading import check_params, parse_params
from yoloforge.config.schema import Params
from yoloforge.data.audit.auditor import Audit, audit
from yoloforge.data.source.class_folders import class_folders
from yoloforge.data.source.files import is_archive
from yoloforge.errors import YoloforgeError, listing
from yoloforge.models.convert.compatibility import check_start
from yoloforge.models.convert.loading import read_weights
from yoloforge.models.spec import ModelSpec
from yoloforge.project import scaffold
from yoloforge.project.choices import recipes, suggest
from yoloforge.project.choices.batching import whole_batch
from yoloforge.project.choices.flip_safety import mirrored_pair
from yoloforge.project.choices.forecast import Pace, Workload
from yoloforge.stages.ingest import show
from yoloforge.training.devices import Hardware, announced_gpus
from yoloforge.training.optim.schedule import Schedule
from yoloforge.utils import console

if TYPE_CHECKING:
    from yoloforge.integrations.ray.executors import Cluster

Settings = dict[str, Any]
"""By dotted name."""

_MOST_MINUTES = 100_000


def init(
    folder: Path,
    data: Path | None,
    images: Path | None,
    given: Settings,
    minutes: float | None,
    paper: bool,
) -> None:
    model = _draft(given).model
    scaffold.refuse_to_overwrite(folder)
    if images and not data:
        raise YoloforgeError("--images needs --data, which says where the labels are")
    if "data.format" in given and not (data or "data.source" in given):
        raise YoloforgeError("--format needs --data, which says where the labels are")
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

    source = read_weights(Path(model.weights)).spec if model.weights else None
    own = (suggest.for_weights(source) if source else {}) | given
    own = {"model.backbone": None} | own if paper else own
    here = {key: str(path) for key, path in paths.items() if path}
    if data:
        settings, notes = for_dataset(audit(_draft(own | here).data), own, minutes, paper, source)
    else:
        settings = _with_recipe(suggest.for_demo(_draft(own)) | _demo_batch(own), own, paper)
        notes = _vetted(_checked(settings), source)
    if chosen := [f"{k}: {json.dumps(value)}" for k, value in settings.items() if k not in given]:
        console.say(f"Chosen for this project:{listing(chosen, most=len(chosen))}")

    scaffold.create_project(folder, scaffold.params_with(settings | located)[0], demo=not data)
    place = located.get("data.source", "")
    if data and (data.is_dir() or is_archive(data)) and not Path(place).is_absolute():
        notes.append(f"To version the dataset or queue experiments: dvc add {shlex.quote(place)}")
    console.say("\n".join([*notes, f"Made {folder}, with its settings in params.yaml. Next:"]))
    move = "" if folder.samefile(".") else f"cd {shlex.quote(str(folder))} && "
    console.say(f"  {move}dvc repro")


def for_dataset(
    dataset: Audit, own: Settings, minutes: float | None, paper: bool, source: ModelSpec | None
) -> tuple[Settings, list[str]]:
    """The settings that suit the data and the hardware that is to train, and notes on them."""
    draft = _draft(_with_recipe({}, own, paper))
    with _cluster_of(draft) as cluster:
        hardware = cluster.hardware(draft.train.workers) if cluster else _this_machine()
        fitting = suggest.for_data(dataset.splits["train"], draft, own.keys(), minutes, hardware)
        settings = _with_recipe(fitting, own, paper)
        if "train.augment.flip" not in own and (pair := mirrored_pair(dataset.classes)):
            console.say(f"Flipping is off, since it would turn {pair[0]!r} into {pair[1]!r}.")
            settings["train.augment.flip"] = 0.0
        params = _checked(settings)
        show(dataset.at(params.model.resolution))
        notes = _vetted(params, source)
        measure, workers = partial(Pace.measure, params, Workload.of(dataset)), params.train.workers
        pace = (
            cluster.as_a_worker(measure, workers) if cluster else measure(hardware.cores / workers)
        )

    if minutes:
        settings["train.epochs"] = suggest.epochs_within(minutes, params, pace)
    length = suggest.for_length(settings["train.epochs"], params.train.batch, pace.work, hardware)
    settings |= length | own
    params = _checked(settings)
    schedule = Schedule.of(params.train, pace.work.sampler(params).steps)
    if warning := schedule.shortfall(from_detector=bool(source and source.classes)):
        console.warn(warning)
    return settings, [*notes, _time_note(params, pace)]


def _cluster_of(params: Params) -> AbstractContextManager["Cluster | None"]:
    if not (params.cluster.address and params.cluster.storage):
        return nullcontext()
    from yoloforge.integrations.ray.executors import cluster_at  # Ray takes seconds to load

    console.say(f"Fitting the settings to the cluster at {params.cluster.address}.")
    return cluster_at(params.cluster.address, params.cluster.storage)


def _this_machine() -> Hardware:
    announced_gpus()
    return Hardware.here()


def _with_recipe(chosen: Settings, own: Settings, paper: bool) -> Settings:
    """The user's own settings win over a paper's recipe, and that over those chosen."""
    params = _draft(chosen | own)
    return chosen | (recipes.published(params.model, params.train.batch) if paper else {}) | own


def _demo_batch(own: Settings) -> Settings:
    """The template's, or the next that divides among the user's workers and their passes."""
    train, usual = _draft(own).train, _draft({}).train.batch
    batch = whole_batch(usual, train.workers * train.accumulate, least_each=2)
    return {} if "train.batch" in own or batch == usual else {"train.batch": batch}


def _vetted(params: Params, source: ModelSpec | None) -> list[str]:
    """Checks what the settings start from, and gives notes on any download."""
    check_start(params, source)
    if params.pretrain.source:
        class_folders(Path(params.pretrain.source))
    return _download_notes(params.model.backbone) if params.model.backbone and not source else []


def _draft(settings: Settings) -> Params:
    """Checks each setting by itself. A batch that is still to be chosen will divide as it must."""
    parts = (settings.get(f"train.{name}") for name in ("workers", "accumulate"))
    count = math.prod(
        int(part) for part in parts if isinstance(part, int | float) and 1 <= part < 1e6
    )
    stand_in = {"train.batch": count} if count > 1 else {}
    return parse_params(scaffold.params_with(stand_in | settings)[1], "--set")


def _checked(settings: Settings) -> Params:
    return check_params(scaffold.params_with(settings)[1], "--set")


def _download_notes(backbone: str) -> list[str]:
    from yoloforge.models.backbones import feature_indices  # timm takes seconds to load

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
    where = "the cluster" if params.cluster.address else "this machine"
    return f"Expect a trained model after about {length} on {where}{extra}."
