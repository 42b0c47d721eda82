"""Where a project keeps things. dvc.yaml names the same paths."""

import os
from functools import cached_property
from pathlib import Path

from yoloforge.config.loading import changed, load_params
from yoloforge.config.schema import Params
from yoloforge.config.search_space import settings_of
from yoloforge.errors import YoloforgeError
from yoloforge.utils.files import read_json


class Results:
    """An ingested dataset, and a model's scores on it."""

    def __init__(self, dataset: Path, reports: Path) -> None:
        self.dataset, self._predictions = dataset, reports / "predictions"
        self.audit = reports / "audit.json"
        self.metrics = reports / "metrics.json"
        self.class_metrics = reports / "class_metrics.json"
        self.errors = reports / "errors.json"
        self.report = reports / "report.html"

    def labels(self, split: str) -> Path:
        return self.dataset / f"{split}.json"

    def predictions(self, split: str) -> Path:
        return self._predictions / f"{split}.json"


class Project(Results):
    """The project in the current folder, where DVC runs every stage."""

    def __init__(self) -> None:
        self.params_file = Path("params.yaml")
        if not self.params_file.is_file():
            raise YoloforgeError(
                f"{Path.cwd()} has no params.yaml; go to a project, or make one: yoloforge init DIR"
            )
        build, reports = Path("build"), Path("reports")
        super().__init__(build / "dataset", reports)
        self.build = build
        self.start_source = build / "start/source.json"
        self.start_weights = build / "start/weights.safetensors"
        self.fingerprints = build / "fingerprints"
        self.fixes = Path("fixes.yaml")
        self.anchors = build / "anchors.json"
        self.anchors_plot = reports / "anchors.png"
        self.best_trial = build / "search/best.json"
        self.search_summary = build / "search/summary.json"
        self.adopted_search = Path("adopted_search.json")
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

        # A queued experiment runs in a temporary copy, and DVC_ROOT then names the original.
        self.home = Path(os.environ.get("DVC_ROOT", Path.cwd()))
        self.cache = self.home / ".yoloforge/cache"
        self.latencies = self.home / "latencies.json"
        self.tracking_lock = self.home / ".yoloforge/mlflow.lock"
        self.outbox = self.home / ".yoloforge/outbox"
        self.viewer_database = self.home / ".yoloforge/viewer"

    def relative(self, path: Path) -> str:
        """Return a path as outputs name it: from the project's folder."""
        return path.as_posix()

    @cached_property
    def params(self) -> Params:
        return load_params(self.params_file)

    @property
    def paths(self) -> list[Path]:
        return [path for path in vars(self).values() if isinstance(path, Path)]

    def chosen_params(self) -> Params:
        """Those of params.yaml, with the settings of the search's winner."""
        return changed(self.params, settings_of(read_json(self.best_trial)), str(self.best_trial))

    def fingerprint(self, name: str) -> Path:
        return self.fingerprints / f"{name}.json"
