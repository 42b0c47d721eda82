"""The pipeline's stages, declared once.

dvc.yaml, the scripts in pipeline/, the fingerprints and `yoloforge.train` all follow from this.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from yoloforge.config.loading import NOT_FOR_TRIALS, settings_in
from yoloforge.config.schema import Params
from yoloforge.project.paths import ProjectPaths


@dataclass(frozen=True, kw_only=True)
class Stage:
    """What `yoloforge.stages.NAME.run` reads and writes."""

    name: str
    title: str
    """What its progress line says."""
    deps: Sequence[Path] = ()
    """The files that it reads, besides its script and the fingerprint of its code."""
    params: Sequence[str] = ()
    """Whole sections wherever that reruns nothing in vain, so that they take in a new setting."""
    outs: Sequence[Path]
    """Single files wherever they can be, since DVC deletes all else in a folder that it owns."""
    persists: bool = False
    """Whether its outputs stay while it runs, for a clone that has them but lacks the data."""
    trains: bool = False
    """Whether it trains detectors, which it can do on Ray or in the calling process."""
    records: bool = False
    """Whether it adds to the MLflow run."""

    @property
    def module(self) -> str:
        return f"yoloforge.stages.{self.name}"

    @property
    def script(self) -> str:
        # An inspect.py would hide the standard library's module from all the scripts beside it.
        return f"pipeline/{'inspect_errors' if self.name == 'inspect' else self.name}.py"


def stages_of(paths: ProjectPaths) -> dict[str, Stage]:
    """Return the stages by name, in an order in which they can run."""
    start = paths.start_source.parent
    search = paths.best_trial.parent
    pretrain = paths.classifier_phases.parent
    train_split = [paths.labels("train"), paths.shards("train")]
    val_split = [paths.labels("val"), paths.shards("val")]
    predictions = [paths.predictions("val"), paths.predictions("test")]
    for_trials = settings_in(Params(), "train").keys() - set(NOT_FOR_TRIALS)
    trial_params = sorted({".".join(key.split(".")[:2]) for key in for_trials})

    stages = [
        Stage(
            name="fingerprint",
            title="Checking what has changed",
            outs=[paths.fingerprints],
            persists=True,
        ),
        Stage(
            name="start",
            title="Reading the starting weights",
            deps=[paths.fingerprint("weights")],
            params=[
                "model",
                "train.freeze",
                "search.trials",
                "search.depth",
                "search.width",
                "search.compound_steps",
            ],
            outs=[start],
        ),
        Stage(
            name="ingest",
            title="Reading the dataset",
            deps=[paths.fingerprint("data"), paths.fingerprint("fixes")],
            params=["data", "model.resolution"],
            outs=[paths.dataset, paths.audit],
            persists=True,
        ),
        Stage(
            name="anchors",
            title="Clustering anchors",
            deps=[start, paths.labels("train")],
            params=["seed", "model.name", "model.anchor_free", "anchors"],
            outs=[paths.anchors, paths.anchors_plot],
        ),
        Stage(
            name="search",
            title="Searching",
            deps=[paths.fingerprint("adopted"), *train_split, *val_split, start, paths.anchors],
            params=["seed", "model", "anchors", "search", *trial_params],
            outs=[search, paths.search_table],
        ),
        Stage(
            name="pretrain",
            title="Pretraining",
            deps=[paths.fingerprint("pretrain_data"), *train_split, start, paths.best_trial],
            params=[
                "seed",
                "model",
                "pretrain",
                "train.weight_decay",
                "train.pretrained_lr_factor",
                "train.augment.flip",
            ],
            outs=[pretrain],
        ),
        Stage(
            name="train",
            title="Preparing to train",
            deps=[*train_split, *val_split, start, paths.anchors, search, pretrain],
            params=["seed", "model", "train"],
            outs=[
                paths.weights,
                paths.run,
                paths.training_table,
                paths.validation_table,
                paths.batch_picture,
            ],
            trains=True,
            records=True,
        ),
        Stage(
            name="export",
            title="Exporting",
            deps=[*train_split, *val_split, paths.weights, paths.run],
            params=["export"],
            outs=[
                paths.exported_weights,
                paths.exported_onnx,
                paths.exported_dynamic,
                paths.exported_spec,
                paths.exports,
                paths.int8_file.parent,
                paths.export_latency,
            ],
            records=True,
        ),
        Stage(
            name="evaluate",
            title="Evaluating",
            deps=[
                paths.dataset,
                paths.run,
                paths.exported_weights,
                paths.exported_onnx,
                paths.exports,
            ],
            params=["evaluate"],
            outs=[
                paths.resolution_metrics,
                *predictions,
                paths.class_plot,
                paths.precision_recall_plot,
                paths.class_metrics,
                paths.metrics,
            ],
            records=True,
        ),
        Stage(
            name="folds",
            title="Cross-validating",
            deps=[*train_split, start, paths.anchors, paths.best_trial],
            params=["seed", "model", "train", "inspect.folds"],
            outs=[paths.fold_predictions],
            trains=True,
        ),
        Stage(
            name="inspect",
            title="Inspecting the errors",
            deps=[
                paths.dataset,
                paths.anchors,
                search,
                paths.classifier_phases,
                paths.run,
                paths.exported_spec,
                paths.exports,
                paths.fold_predictions,
                paths.audit,
                paths.anchors_plot,
                paths.training_table,
                paths.batch_picture,
                paths.export_latency,
                *predictions,
                paths.metrics,
                paths.class_metrics,
                paths.resolution_metrics,
            ],
            params=["inspect"],
            outs=[paths.errors, paths.report],
            records=True,
        ),
    ]
    return {stage.name: stage for stage in stages}
