"""The project's experiment in MLflow: its own SQLite file, or the server that the user names."""

import os
import sys
import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunInfo, RunTag
from mlflow.exceptions import MlflowException

from yoloforge.errors import YoloforgeError, few
from yoloforge.integrations.mlflow.outbox import OutboxEntry
from yoloforge.project.paths import Project
from yoloforge.utils.files import digest, read_json
from yoloforge.utils.servers import LOOPBACK, serving

_KEY_TAG = "yoloforge.key"


def tracking_uri(project: Project) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{project.home / 'mlflow.db'}"


def registry_uri() -> str:
    """Return the registry's address: a server's, or else the working directory's project's."""
    return os.environ.get("MLFLOW_TRACKING_URI") or tracking_uri(Project())


class TrackingStore:
    """The project's experiment, and a client for it."""

    def __init__(self, project: Project) -> None:
        with FileLock(project.tracking_lock):  # processes that made either at once would crash
            self.client = MlflowClient(tracking_uri(project))
            self.experiment = _experiment(self.client, project)
        self._runs: dict[str, RunInfo] = {}

    def run(self, description: Mapping[str, Any]) -> RunInfo:
        """Find a run by its key, or make it.

        Each DVC experiment has a run of its name, even one that shares its training with another.
        """
        key = description["key"]
        tags = dict(description["tags"])
        if parent := description.get("parent"):
            parent_id = self.run(parent).run_id
            tags["mlflow.parentRunId"] = parent_id
            key = f"{parent_id}-{key}"
        info = self._found_or_made(key, description, tags)
        if description["name"] not in (None, info.run_name):
            key = f"{key}-{digest(description['name'])}"
            info = self._found_or_made(key, description, tags | {"same_training_as": info.run_id})
        return info

    def _found_or_made(
        self, key: str, description: Mapping[str, Any], tags: Mapping[str, str]
    ) -> RunInfo:
        if key not in self._runs:
            client = self.client
            found = client.search_runs([self.experiment], f"tags.`{_KEY_TAG}` = '{key}'")
            run = next(iter(found), None) or client.create_run(
                self.experiment, None, {_KEY_TAG: key, **tags}, description["name"]
            )
            if not run.data.params:
                params = [Param(name, value) for name, value in description["params"].items()]
                client.log_batch(run.info.run_id, params=params)
            self._runs[key] = run.info
        return self._runs[key]

    def deliver(self, entry: OutboxEntry) -> None:
        """Log all of an entry but its files.

        The steps that the run already has are skipped, and a changed result takes the next step.
        """
        client = self.client
        run = self.run(entry.run).run_id
        latest = client.get_run(run).data.metrics
        rows = {int(row["epoch"] or 0): row for row in entry.curves}
        if any(step <= latest.get("epoch", 0) for step in rows):  # a death may have left a gap
            for metric in client.get_metric_history(run, "epoch"):
                rows.pop(metric.step, None)
        points = [
            (key, row[key], step)
            for step, row in rows.items()
            for key in sorted(row, key="epoch".__eq__)  # last, as the sign that its row is whole
        ] + [
            (key, value, len(client.get_metric_history(run, key)) if key in latest else 0)
            for key, value in entry.results.items()
            if latest.get(key) != value
        ]
        metrics = [Metric(k, v, entry.time_ms, step) for k, v, step in points if v is not None]
        client.log_batch(run, metrics, tags=[RunTag(*tag) for tag in entry.tags.items()])
        if entry.status == "RUNNING":
            client.update_run(run, entry.status)
        elif entry.status:
            client.set_terminated(run, entry.status, entry.time_ms)

    def deliver_file(self, entry: OutboxEntry, file: Path, name: Path) -> None:
        """Log one of an entry's files, at the artifact path `name`."""
        client = self.client
        run = self.run(entry.run).run_id
        client.log_artifact(run, str(file), "/".join(name.parts[:-1]) or None)
        if entry.model:
            from yoloforge.integrations.mlflow.registry import log_model  # slow to import

            log_model(client, client.get_run(run), file, entry.model)

    def result(self, name: str, split: str) -> tuple[Any, Any]:
        """Return the labels and predictions of the latest finished run with this name or id."""
        found = self.client.search_runs([self.experiment], f"metrics.`{split}/hits` >= 0")
        run = next((r.info for r in found if name in (r.info.run_name, r.info.run_id)), None)
        if run is None:
            known = few([str(r.info.run_name) for r in found]) or "none yet"
            raise YoloforgeError(f"{name} is no file, project or run; the latest runs are {known}")
        with tempfile.TemporaryDirectory() as scratch:
            try:
                labels, predictions = (
                    self.client.download_artifacts(run.run_id, f"{kind}/{split}.json", scratch)
                    for kind in ("labels", "predictions")
                )
            except MlflowException:
                raise YoloforgeError(
                    f"MLflow cannot give the {split} labels and predictions of {name}; compare "
                    "its project's folder instead"
                ) from None
            return read_json(Path(labels)), read_json(Path(predictions))


def _experiment(client: MlflowClient, project: Project) -> str:
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or project.home.name
    is_own_store = not os.environ.get("MLFLOW_TRACKING_URI")
    artifacts = (project.home / "mlartifacts").as_uri()
    experiment = client.get_experiment_by_name(name)
    if experiment and is_own_store and experiment.artifact_location != artifacts:
        # The project has moved, and an experiment's folder cannot: it would write to the old one.
        name = f"{name} {digest(artifacts)[:4]}"
        experiment = client.get_experiment_by_name(name)
    if experiment is None:
        is_local = client.tracking_uri.startswith("sqlite:")
        return client.create_experiment(name, artifacts if is_local else None)
    if experiment.lifecycle_stage == "deleted":  # its name stays taken
        client.restore_experiment(experiment.experiment_id)
    return experiment.experiment_id


def runs_page(project: Project) -> str:
    """Return the path of the project's runs in MLflow's UI, which opens on other pages."""
    return f"/#/experiments/{TrackingStore(project).experiment}/runs?workflowType=machine_learning"


def ui(project: Project, port: int) -> AbstractContextManager[None]:
    """Run MLflow's own server on the project's store, for as long as a block lasts."""
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    os.environ["MLFLOW_BACKEND_STORE_URI"] = tracking_uri(project)  # it may hold a password
    address = ["--host", LOOPBACK, "--port", str(port), "--workers", "1"]
    command = [sys.executable, "-m", "mlflow", "server", *address]
    return serving("MLflow", command, port, project.cache / "mlflow.log")
