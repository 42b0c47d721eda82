"""Where a project keeps things. `yoloforge.project.pipeline` says which stage writes each."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from yoloforge.config.loading import load_params, with_settings
from yoloforge.config.schema import Params
from yoloforge.config.search_space import settings_of
from yoloforge.errors import YoloforgeError
from yoloforge.utils.files import read_json


class Results:
    """The paths of an ingested dataset, and of a model's scores on it."""

    def __init__(self, dataset: Path, reports: Path) -> None:
        self.dataset = dataset
        self.reports = reports
        self.audit = reports / "audit.json"
        self.metrics = reports / "metrics.json"
        self.class_metrics = reports / "class_metrics.json"
        self.errors = reports / "errors.json"
        self.report = reports / "report.html"

    def labels(self, split: str) -> Path:
        return self.dataset / f"{split}.json"

    def shards(self, split: str) -> Path:
        return self.dataset / split

    def predictions(self, split: str) -> Path:
        return self.reports / "predictions" / f"{split}.json"


class ProjectPaths(Results):
    """The paths of a project's settings and outputs, below its `root`."""

    def __init__(self, root: Path) -> None:
        build = root / "build"
        reports = root / "reports"
        super().__init__(build / "dataset", reports)
        self.root = root
        self.build = build

        self.params_file = root / "params.yaml"
        self.dvc_file = root / "dvc.yaml"
        self.fixes = root / "fixes.yaml"
        self.adopted_search = root / "adopted_search.json"

        self.fingerprints = build / "fingerprints"
        self.start_source = build / "start/source.json"
        self.start_weights = build / "start/weights.safetensors"
        self.anchors = build / "anchors.json"
        self.anchors_plot = reports / "anchors.png"
        self.best_trial = build / "search/best.json"
        self.search_summary = build / "search/summary.json"
        self.front_plot = build / "search/front.png"
        self.settings_plot = build / "search/settings.png"
        self.search_table = reports / "search.csv"
        self.classifier_phases = build / "pretrain/phases.json"
        self.classifier_backbone = build / "pretrain/backbone.safetensors"
        self.weights = build / "train/weights.safetensors"
        self.run = build / "train/run.json"
        self.training_table = reports / "training.csv"
        self.validation_table = reports / "validation.csv"
        self.batch_picture = reports / "batch.jpg"
        self.exported_weights = build / "export/model.safetensors"
        self.exported_onnx = build / "export/model.onnx"
        self.exported_dynamic = build / "export/model.dynamic.onnx"
        self.exported_int8 = build / "export/model.int8.onnx"
        self.int8_file = build / "int8/model.int8.onnx"
        self.int8_loss = build / "int8/loss.json"
        self.exported_spec = build / "export/card.json"
        self.exports = build / "export/scores.json"
        self.export_latency = reports / "latency.json"
        self.fold_predictions = build / "folds/train.json"
        self.resolution_metrics = reports / "resolutions.json"
        self.class_plot = reports / "plots/class_ap.json"
        self.precision_recall_plot = reports / "plots/precision_recall.json"
        self.ablations = reports / "ablations"

    @property
    def paths(self) -> list[Path]:
        return [path for path in vars(self).values() if isinstance(path, Path)]

    def fingerprint(self, name: str) -> Path:
        return self.fingerprints / f"{name}.json"

    def relative(self, path: Path) -> str:
        """Return a path as outputs and dvc.yaml name it: from the project's root."""
        return path.relative_to(self.root).as_posix()


class Project(ProjectPaths):
    """A project that exists: by default the one in the working directory, where DVC runs."""

    def __init__(self, root: Path | None = None) -> None:
        super().__init__(root or Path())
        if not self.params_file.is_file():
            raise YoloforgeError(
                f"{self.root.absolute()} has no params.yaml; go to a project, or make one: "
                "yoloforge init DIR"
            )
        # A queued experiment runs in a temporary copy, and DVC_ROOT then names the original.
        self.home = (root or Path(os.environ.get("DVC_ROOT", ""))).absolute()
        self.cache = self.home / ".yoloforge/cache"
        self.latencies = self.home / "latencies.json"
        self.tracking_lock = self.home / ".yoloforge/mlflow.lock"
        self.outbox = self.home / ".yoloforge/outbox"
        self.viewer_database = self.home / ".yoloforge/viewer"

    @cached_property
    def params(self) -> Params:
        """The settings of params.yaml, in which a relative path starts at the project's root."""
        params = load_params(self.params_file)

        def located(path: str | None) -> str | None:
            return path and str(self.root / path)

        source = str(self.root / params.data.source)
        weights = located(params.model.weights_file) or params.model.weights
        return replace(
            params,
            data=replace(params.data, source=source, images=located(params.data.images)),
            model=replace(params.model, weights=weights),
            pretrain=replace(params.pretrain, source=located(params.pretrain.source)),
        )

    def chosen_params(self) -> Params:
        """Return the settings of params.yaml, with those of the search's winner over them."""
        return with_settings(
            self.params, settings_of(read_json(self.best_trial)), str(self.best_trial)
        )
