"""Makes a project, with settings that suit its dataset and the hardware."""

import json
import math
import shlex
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yoloforge.config.loading import check_params, parse_params
from yoloforge.config.named_starts import NAMED_STARTS, with_credit
from yoloforge.config.schema import Params
from yoloforge.data.audit.auditor import Audit, audit
from yoloforge.data.audit.display import show_audit
from yoloforge.data.source.class_folders import class_folders
from yoloforge.data.source.files import is_archive
from yoloforge.errors import ParamsError, listing
from yoloforge.models.convert.compatibility import check_start
from yoloforge.models.convert.loading import read_weights
from yoloforge.models.spec import ModelSpec
from yoloforge.project import scaffold
from yoloforge.project.choices import default_start, recipes, suggest
from yoloforge.project.choices.batching import divisible_batch
from yoloforge.project.choices.flip_safety import mirrored_pair
from yoloforge.project.choices.forecast import StepTimeModel, Workload
from yoloforge.project.dvc_file import refuse_stale
from yoloforge.project.paths import Project, ProjectPaths
from yoloforge.training.devices import Hardware, announced_gpus
from yoloforge.training.optim.schedule import Schedule
from yoloforge.utils import console
from yoloforge.utils.files import digest, file_digest, read_json, write_bytes, write_json

if TYPE_CHECKING:
    from yoloforge.integrations.ray.executors import Cluster

Settings = dict[str, Any]
"""Settings by their dotted names."""

_MOST_MINUTES = 100_000
_START_PATHS = ("model.weights", "pretrain.source")
_UNTIMED = ("data.classes", "export.", "evaluate.", "inspect.", "cluster.checkpoint_seconds")
"""The beginnings of the settings on which the time of a training does not depend."""
_WHERE = "the project"


def init_project(
    folder: Path, data: Path | None, given: Settings, minutes: float | None, *, paper: bool = False
) -> None:
    """Make a project for a dataset, or without one for the demo."""
    _check_minutes(minutes, data, given)
    scaffold.require_room(folder)
    params_text = _choose_params(folder, data, given, minutes, paper=paper)
    scaffold.create_project(folder, params_text, demo=not data)
    if data and (data.is_dir() or is_archive(data)):
        source = scaffold.path_from(folder, data)
        if not Path(source).is_absolute():
            command = f"dvc add {shlex.quote(source)}"
            console.say(f"To version the dataset or queue experiments: {command}")


def prepare_for_training(
    folder: Path, data: Path, given: Settings, minutes: float | None
) -> Project:
    """Return the project for a call of `yoloforge.train`, made or brought in line with it.

    The same call again keeps params.yaml, and so resumes. Another call chooses anew, unless
    somebody else wrote or edited that file: then only the given settings change in it.
    """
    _check_minutes(minutes, data, given)
    paths = ProjectPaths(folder)
    file = paths.params_file
    note = folder / ".yoloforge/last_call.json"
    last = read_json(note) if note.exists() else {}
    located = _located(folder, data, given)
    call = digest(given | located, minutes)
    timed = {key: value for key, value in given.items() if not key.startswith(_UNTIMED)}
    timing = digest(timed | located, minutes)
    in_one_process = {"train.workers": 1} | given

    if not file.exists():
        init_project(folder, data, in_one_process, minutes)
    elif file_digest(file) != last.get("params"):
        refuse_stale(paths.dvc_file)
        if minutes is not None and call != last.get("call"):
            raise ParamsError(
                f"minutes would choose settings in place of yours in {file}; give train.epochs "
                "instead, or a new folder"
            )
        text, document = scaffold.params_with(given | located, file)
        check_params(document, _WHERE)
        write_bytes(file, text.encode())
        return Project(folder)
    elif call != last["call"]:
        if minutes and timing == last["timing"]:  # a new timing would differ, and so retrain
            in_one_process["train.epochs"] = Project(folder).params.train.epochs
        write_bytes(file, _choose_params(folder, data, in_one_process, minutes).encode())
    write_json(note, {"call": call, "timing": timing, "params": file_digest(file)})
    return Project(folder)


def _check_minutes(minutes: float | None, data: Path | None, given: Settings) -> None:
    if minutes is None:
        return
    if not data:
        raise ParamsError("--minutes needs --data")
    if not (isinstance(minutes, Real) and 1 <= minutes <= _MOST_MINUTES):
        raise ParamsError(f"minutes: is {minutes!r}, but should be from 1 to {_MOST_MINUTES:,}")
    if "train.epochs" in given:
        raise ParamsError("minutes chooses train.epochs; give one or the other")


def _located(folder: Path, data: Path | None, given: Settings) -> dict[str, str]:
    """Return the paths that were given from the working directory, as params.yaml has them."""
    keys = ("data.images", *_START_PATHS) if data else _START_PATHS
    paths = {key: Path(str(given[key])).expanduser() for key in keys if given.get(key)}
    if given.get("model.weights") in tuple(NAMED_STARTS):
        del paths["model.weights"]
    paths |= {"data.source": data} if data else {}
    return {key: scaffold.path_from(folder, path) for key, path in paths.items()}


def _choose_params(
    folder: Path, data: Path | None, given: Settings, minutes: float | None, *, paper: bool = False
) -> str:
    """Return the text of a new params.yaml, and print what was chosen."""
    model = _draft(given).model
    if paper and model.anchor_free:
        raise ParamsError("--paper: neither paper has a recipe for model.anchor_free")
    if data and "data.source" in given:
        raise ParamsError("data.source: with --data, the dataset is given twice")
    located = _located(folder, data, given)

    source = read_weights(model.weights).spec if model.weights else None
    fixed = (suggest.for_weights(source) if source else {}) | given
    if paper:
        fixed = {"model.backbone": None} | fixed
    if data:
        dataset = audit(_draft(fixed | {"data.source": str(data)}).data)
        settings, notes = _for_dataset(dataset, fixed, minutes, paper, source)
    else:
        settings = _with_recipe(suggest.for_demo(_draft(fixed)) | _demo_batch(fixed), fixed, paper)
        notes = _vetted(_checked(settings), source)
    if chosen := [f"{k}: {json.dumps(value)}" for k, value in settings.items() if k not in given]:
        console.say(f"Chosen for this project:{listing(chosen, most=len(chosen))}")
    for note in notes:
        console.say(note)
    return scaffold.params_with(settings | located)[0]


def _for_dataset(
    dataset: Audit, fixed: Settings, minutes: float | None, paper: bool, source: ModelSpec | None
) -> tuple[Settings, list[str]]:
    """Choose the settings that suit the data and the hardware that is to train, with notes."""
    draft = _draft(_with_recipe({}, fixed, paper))
    minutes_to_fit = minutes or suggest.DEFAULT_MINUTES
    with _cluster_of(draft) as cluster:
        hardware = cluster.hardware(draft.train.workers) if cluster else _this_machine()
        wanted = suggest.coco_start(hardware, minutes_to_fit)
        if default_start.is_open(fixed) and (name := default_start.obtain(wanted)):
            source = read_weights(name).spec
            fixed = {"model.weights": name} | suggest.for_weights(source) | fixed
            draft = _draft(fixed)
        train = dataset.splits["train"]
        fitting = suggest.for_data(train, draft, fixed.keys(), minutes_to_fit, hardware)
        settings = _with_recipe(fitting, fixed, paper)
        if "train.augment.flip" not in fixed and (pair := mirrored_pair(dataset.classes)):
            console.say(f"Flipping is off, since it would turn {pair[0]!r} into {pair[1]!r}.")
            settings["train.augment.flip"] = 0.0
        params = _checked(settings)
        show_audit(dataset.at(params.model.resolution))
        notes = _vetted(params, source)
        workers = params.train.workers
        measure = partial(StepTimeModel.measure, params, Workload.of(dataset))
        step_time = (
            cluster.as_a_worker(measure, workers) if cluster else measure(hardware.cores / workers)
        )

    if minutes and "train.epochs" not in fixed:
        settings["train.epochs"] = suggest.epochs_within(minutes, params, step_time)
    length = suggest.for_length(
        settings["train.epochs"], params.train.batch, step_time.work, hardware
    )
    settings |= length | fixed
    params = _checked(settings)
    schedule = Schedule.of(params.train, step_time.work.sampler(params).steps)
    if warning := schedule.shortfall(from_detector=bool(source and source.classes)):
        console.warn(warning)
    return settings, [*notes, _time_note(params, step_time)]


def _cluster_of(params: Params) -> AbstractContextManager["Cluster | None"]:
    if not (params.cluster.address and params.cluster.storage):
        return nullcontext()
    from yoloforge.integrations.ray.executors import cluster_at  # Ray takes seconds to load

    console.say(f"Fitting the settings to the cluster at {params.cluster.address}.")
    return cluster_at(params.cluster.address, params.cluster.storage)


def _this_machine() -> Hardware:
    announced_gpus()
    return Hardware.here()


def _with_recipe(chosen: Settings, fixed: Settings, paper: bool) -> Settings:
    """Merge settings: the fixed ones win over a paper's recipe, and that over the chosen ones."""
    params = _draft(chosen | fixed)
    return chosen | (recipes.published(params.model, params.train.batch) if paper else {}) | fixed


def _demo_batch(fixed: Settings) -> Settings:
    """Raise the template's batch to the next that divides among the workers and their passes."""
    train = _draft(fixed).train
    usual = _draft({}).train.batch
    batch = divisible_batch(usual, train.workers * train.accumulate, least_each=2)
    return {} if "train.batch" in fixed or batch == usual else {"train.batch": batch}


def _vetted(params: Params, source: ModelSpec | None) -> list[str]:
    """Check what the settings start from, and return notes on its licence or download."""
    check_start(params, source)
    if params.pretrain.source:
        class_folders(Path(params.pretrain.source))
    if params.model.weights in NAMED_STARTS:
        return [f"The model starts from {with_credit(str(params.model.weights))}."]
    return _download_notes(params.model.backbone) if params.model.backbone and not source else []


def _draft(settings: Settings) -> Params:
    """Check each setting by itself, with a stand-in for a batch that is still to be chosen."""
    parts = (settings.get(f"train.{name}") for name in ("workers", "accumulate"))
    count = math.prod(
        int(part) for part in parts if isinstance(part, int | float) and 1 <= part < 1e6
    )
    stand_in = {"train.batch": count} if count > 1 else {}
    return parse_params(scaffold.params_with(stand_in | settings)[1], _WHERE)


def _checked(settings: Settings) -> Params:
    return check_params(scaffold.params_with(settings)[1], _WHERE)


def _download_notes(backbone: str) -> list[str]:
    from yoloforge.models.backbones import feature_indices  # timm takes seconds to load

    feature_indices(backbone)  # refuses a name that cannot be a backbone
    return [
        f"The first run will download the pretrained backbone {backbone} from huggingface.co.",
        "To train from scratch, with no download, set model.backbone to null in params.yaml.",
    ]


def _time_note(params: Params, step_time: StepTimeModel) -> str:
    minutes = step_time.seconds(params) / 60
    length = (
        f"{minutes / 60:,.1f} hours" if minutes > 120 else f"{minutes:.{minutes < 10:d}f} minutes"
    )
    uncounted = {
        "search": params.search.trials,
        "pretraining": params.pretrain.epochs,
        "folds": params.inspect.folds,
        "compiling": params.train.speed.compile,
    }
    extra = "".join(f", plus {name}" for name, is_on in uncounted.items() if is_on)
    where = "the cluster" if params.cluster.address else "this machine"
    return f"Expect `dvc repro` to end after about {length} on {where}{extra}."
