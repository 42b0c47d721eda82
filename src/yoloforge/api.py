"""Checks, trains and evaluates from Python, with the functions that the commands and stages use.

Each imports its work when it is called, so that `check` loads no PyTorch.
"""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yoloforge.config.loading import assign, flatten, parse_params
from yoloforge.config.schema import Params
from yoloforge.errors import ModelError, ParamsError, YoloforgeError
from yoloforge.project.paths import Project, Results
from yoloforge.utils import console
from yoloforge.utils.files import read_json, write_json
from yoloforge.utils.processes import quiet_libraries

if TYPE_CHECKING:
    from yoloforge.data.audit.auditor import Audit
    from yoloforge.data.records import Finding
    from yoloforge.inference.detector import Detector

PathLike = str | os.PathLike[str]
Metrics = dict[str, dict[str, float | None]]
"""The content of metrics.json: each split's scores, as in `metrics["test"]["ap"]`."""

_CHECK_SETTINGS = ("data.images", "data.format", "data.classes", "data.group", "model.resolution")
_EVALUATE_SETTINGS = ("data.images", "data.format", "data.classes", "model.resolution")


@dataclass(frozen=True)
class CheckResult:
    """A dataset that is fit to train on, and what is amiss in it."""

    format: str
    classes: list[str]
    splits: dict[str, dict[str, int]]
    """The number of "images" and of "boxes" in each split."""
    findings: "list[Finding]" = field(repr=False)
    audit: "Audit" = field(repr=False)
    """The images with their repaired labels."""


@dataclass(frozen=True)
class TrainResult:
    """A trained and exported model."""

    metrics: Metrics
    detector: "Detector" = field(repr=False)
    report: Path
    """The HTML report."""


@dataclass(frozen=True)
class EvaluateResult:
    """A model's scores on a dataset, all of whose images count as "test"."""

    metrics: Metrics
    errors: Any = field(repr=False)
    """The content of errors.json: intervals, error causes, and a verdict for every box."""
    findings: "list[Finding]" = field(repr=False)
    report: Path | None
    """The HTML report, if there was an `out` to write it to."""


def check(data: PathLike, *, settings: Mapping[str, Any] | None = None) -> CheckResult:
    """Read and audit a dataset as training would, and raise `DatasetError` if it is unfit.

    `data` is its folder, zip archive or label file. `settings` has dotted keys of params.yaml.
    """
    with _library_call("Checking the dataset"):
        from yoloforge.data.audit.auditor import audit

        params = dataset_params(data, _plain(settings), _CHECK_SETTINGS)
        dataset = audit(params.data).at(params.model.resolution)
    summary = dataset.summary()
    return CheckResult(
        dataset.format, summary["classes"], summary["splits"], dataset.findings, dataset
    )


def train(
    data: PathLike,
    out: PathLike,
    *,
    settings: Mapping[str, Any] | None = None,
    minutes: float | None = None,
) -> TrainResult:
    """Make the project `out` as `yoloforge init` does, and run its whole pipeline.

    `settings` has dotted keys of params.yaml, and `minutes` fits the model and its epochs to a
    time. Ray is started only for several `train.workers`, a search or a cluster. A second call
    resumes an interrupted training, and does not repeat a finished one.
    """
    with _library_call("Preparing the project"):
        from yoloforge.inference.detector import Detector
        from yoloforge.project.initialise import prepare_for_training
        from yoloforge.training.devices import preserved_torch_state

        with preserved_torch_state():
            project = prepare_for_training(_path(out), _path(data), _plain(settings), minutes)
            _run_pipeline(project)
        detector = Detector.load(project.exported_onnx)
    console.say(f"Those paths and commands are for the project's folder, {project.root}.")
    return TrainResult(read_json(project.metrics), detector, project.report)


def evaluate(
    model: "PathLike | Detector",
    data: PathLike,
    *,
    out: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> EvaluateResult:
    """Score a model on every image of a labelled dataset.

    `model` is a model file, a `models:/` address or a `Detector`. `settings` has dotted keys of
    params.yaml. The report and its files are written to `out`, if that is given.
    """
    with _library_call("Evaluating"), tempfile.TemporaryDirectory() as scratch:
        from yoloforge.data.audit.auditor import audit_for_scoring
        from yoloforge.data.shard_writer import write_dataset
        from yoloforge.inference.split_results import results_in
        from yoloforge.report.page import write_report
        from yoloforge.stages.inspect import find_errors
        from yoloforge.stages.scoring import score_splits

        settings = _plain(settings)
        params = dataset_params(data, settings, _EVALUATE_SETTINGS)
        resolution = params.model.resolution if "model.resolution" in settings else None
        detector = load_detector(model, resolution)
        spec = detector.spec
        dataset = audit_for_scoring(params.data, spec.classes).at(spec.resolution)

        results = Results(Path(scratch, "dataset"), _path(out or Path(scratch, "reports")))
        if out:
            _claim_for_evaluation(results.reports, dataset, params)
        write_json(results.audit, dataset.summary())
        write_dataset(dataset, results.dataset)
        score_splits(partial(results_in, detector), results, ["test"])
        errors = find_errors(results, ["test"], spec.confidence)
        write_json(results.errors, errors, indent=None)
        if out:
            write_report(results, spec)
        report = results.report if out else None
        return EvaluateResult(read_json(results.metrics), errors, dataset.findings, report)


def load_detector(model: "PathLike | Detector", resolution: int | None = None) -> "Detector":
    """Load a model from a file, or from MLflow's registry by its `models:/` address."""
    from yoloforge.inference.detector import Detector

    is_registered = isinstance(model, str) and model.startswith("models:/")
    if resolution and (is_registered or isinstance(model, Detector)):
        raise ParamsError("another resolution needs the path of a .safetensors file")
    if isinstance(model, Detector):
        return model
    if not isinstance(model, str | os.PathLike):
        raise ModelError(
            "a model is a path, a models:/ address, or a Detector, as `result.detector`"
        )
    if not is_registered:
        return Detector.load(model, resolution)
    from yoloforge.integrations.mlflow.registry import fetch
    from yoloforge.integrations.mlflow.store import registry_uri

    with tempfile.TemporaryDirectory() as scratch:
        return Detector.load(fetch(registry_uri(), str(model), Path(scratch)))


def dataset_params(data: PathLike, settings: Mapping[str, Any], used: Sequence[str] = ()) -> Params:
    """Check the settings for reading a dataset. Any that is not among `used` is refused."""
    if strays := [key for key in settings if used and key not in used]:
        raise ParamsError(f"{strays[0]}: has no use here, which takes only {', '.join(used)}")
    document = {"data": {"source": str(Path(data).expanduser())}}
    assign(document, settings)
    return parse_params(document, "this call")


@contextmanager
def _library_call(title: str) -> Iterator[None]:
    with quiet_libraries(), console.ProgressBar(title):
        yield


def _path(path: PathLike) -> Path:
    return Path(path).expanduser().absolute()


def _plain(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return settings by dotted name, with paths, tuples and NumPy's values as YAML has them."""

    def as_json(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    if not isinstance(settings, Mapping | None):
        raise ParamsError('settings: should be a dictionary, as in {"train.epochs": 50}')
    return dict(flatten(json.loads(json.dumps(dict(settings or {}), default=as_json))))


def _run_pipeline(project: Project) -> None:
    """Run every stage in turn. What they record waits in the outbox, for `dvc repro` to send."""
    from yoloforge.project.outputs import remove_outputs
    from yoloforge.project.pipeline import stages_of

    params = project.params
    in_process = params.train.workers == 1 and not params.cluster.address
    for stage in stages_of(project).values():
        options = {"in_process": in_process} if stage.trains else {}
        with console.ProgressBar(stage.title):
            remove_outputs(stage)
            import_module(stage.module).run(project, **options)


def _claim_for_evaluation(out: Path, dataset: "Audit", params: Params) -> None:
    """Write the labels to `out`, unless that could overwrite anything of the user's."""
    from yoloforge.data.shard_writer import coco_labels
    from yoloforge.data.source.guards import refuse_edited, refuse_inside_dataset, write_sealed

    labels_file = out / "labels.json"
    refuse_inside_dataset(out, params.data, "--out")
    if out.is_file():
        raise YoloforgeError(f"{out} is a file; name a folder for the report")
    if out.exists() and any(out.iterdir()) and not labels_file.exists():
        raise YoloforgeError(f"{out} has files that it could overwrite; use a new folder")
    labels = coco_labels(dataset, "test")
    refuse_edited(labels_file, labels, "--out")
    write_sealed(labels_file, labels)
