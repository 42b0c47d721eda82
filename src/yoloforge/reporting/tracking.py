"""The MLflow run that the stages of one pipeline run share.

Stages find it by a hash of all that training depends on, so no output holds a run id. Logging
the same thing twice is harmless, which lets a stage be resumed or run again.
"""

import logging
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from yoloforge.config import Params
from yoloforge.errors import YoloforgeError, few
from yoloforge.files import digest, read_json
from yoloforge.params import settings_in
from yoloforge.project import Project
from yoloforge.reporting.serving import LOOPBACK, serving
from yoloforge.space import settings_of

_KEY_TAG = "yoloforge.key"

Values = Mapping[str, float | None]


def tracking_uri(project: Project) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{project.home / 'mlflow.db'}"


class Run:
    def __init__(
        self,
        client: MlflowClient,
        experiment: str,
        key: str,
        *,
        name: str | None,
        params: Mapping[str, object],
        tags: Mapping[str, str],
    ) -> None:
        """Finds the run with this key, or makes it."""
        self._client, self._experiment, self._key = client, experiment, key
        found = client.search_runs([experiment], f"tags.`{_KEY_TAG}` = '{key}'", max_results=1)
        if found:
            info = found[0].info
        else:
            info = client.create_run(experiment, None, {_KEY_TAG: key, **tags}, name).info
            client.log_batch(info.run_id, params=[Param(k, str(v)) for k, v in params.items()])
        self.id, self.name = info.run_id, info.run_name

    def log_curves(self, rows: Sequence[Values]) -> None:
        """Each row's values, at the step of its "epoch". Steps that the run has are skipped."""
        logged = self._client.get_run(self.id).data.metrics.get("epoch", 0)
        epochs = ((int(row["epoch"] or 0), row) for row in rows)
        self._log((k, v, step) for step, row in epochs if step > logged for k, v in row.items())

    def log_results(self, values: Values) -> None:
        """A result that has changed, as after an edit of the test labels, takes the next step."""
        latest = self._client.get_run(self.id).data.metrics
        self._log(
            (key, value, len(self._client.get_metric_history(self.id, key)) if key in latest else 0)
            for key, value in values.items()
            if latest.get(key) != value
        )

    def _log(self, points: Iterable[tuple[str, float | None, int]]) -> None:
        now = round(1000 * time.time())
        metrics = [
            Metric(key, value, now, step) for key, value, step in points if value is not None
        ]
        self._client.log_batch(self.id, metrics)

    def log_files(self, *paths: Path) -> None:
        for path in paths:
            self._client.log_artifact(self.id, str(path))

    def log_result_files(self, labels: Path, predictions: Path) -> None:
        """So that `logged_result` can score this run again, on later labels."""
        self._client.log_artifact(self.id, str(labels), "labels")
        self._client.log_artifact(self.id, str(predictions), "predictions")

    def set_tag(self, name: str, value: str) -> None:
        self._client.set_tag(self.id, name, value)

    def log_child(
        self,
        name: str,
        *,
        params: Mapping[str, object],
        tags: Mapping[str, str],
        curves: Sequence[Values],
        results: Values,
        status: str = "FINISHED",
    ) -> None:
        """A trial, as a run under this one."""
        key, tags = f"{self._key}-{digest(name)}", {"mlflow.parentRunId": self.id, **tags}
        child = Run(self._client, self._experiment, key, name=name, params=params, tags=tags)
        child.log_curves(curves)
        child.log_results(results)
        self._client.set_terminated(child.id, status)


def log_search(run: Run, search: Mapping[str, Any]) -> None:
    """Only trials that finished have a `final_ap`, to be ranked by."""
    for trial in search["trials"]:
        status = {"stopped": "KILLED", "failed": "FAILED"}.get(trial["status"], "FINISHED")
        run.log_child(
            f"trial {trial['trial']}, {trial['status']}",
            params=settings_of(trial),
            tags={key: str(trial[key]) for key in ("status", "front", "failure") if trial[key]},
            curves=trial["history"],
            results={name: trial[name] for name in search["costs"]}
            | {"final_ap": trial["ap"] if status == "FINISHED" else None},
            status=status,
        )


def describe_settings(params: Params) -> dict[str, Any]:
    """Those that training depends on, by dotted name. A path is cut to its last part."""
    settings = settings_in(params, "seed", "model", "anchors", "train")
    settings |= settings_in(params, "pretrain") if params.pretrain.epochs else {}
    for key in settings.keys() & {"model.weights", "pretrain.source"}:
        settings[key] = settings[key] and Path(settings[key]).name
    return settings


@contextmanager
def tracked(
    project: Project, description: Mapping[str, Any] | None = None, name: str | None = None
) -> Iterator[Run]:
    """By default the run that the train stage described. Its status follows that of the block.

    Each DVC experiment has a run of its name, even one that shares its training with another.
    """
    description, dvc_name = description or read_json(project.run), os.environ.get("DVC_EXP_NAME")
    client, experiment = _open(project)
    key, params = description["key"], description["params"]
    tags = {"dataset_hash": description["dataset_hash"], **_git_tags()}
    if dvc_name:  # whose later settings cannot change, as those of a plain run can
        params = params | settings_in(project.params, "export", "evaluate", "inspect")
    run = Run(client, experiment, key, name=name or dvc_name, params=params, tags=tags)
    if dvc_name and run.name != dvc_name:
        key, tags = f"{key}-{digest(dvc_name)}", tags | {"same_training_as": run.id}
        run = Run(client, experiment, key, name=dvc_name, params=params, tags=tags)
    client.update_run(run.id, status="RUNNING")
    try:
        yield run
    except BaseException as error:
        client.set_terminated(
            run.id, "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
        )
        raise
    client.set_terminated(run.id)


def _open(project: Project) -> tuple[MlflowClient, str]:
    """The store and the experiment. Processes that made either at once would crash."""
    logging.getLogger("mlflow").setLevel(logging.ERROR)
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    with FileLock(project.tracking_lock):
        client = MlflowClient(tracking_uri(project))
        return client, _experiment(client, project)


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


def _git_tags() -> dict[str, str]:
    git = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=False)
    return {"mlflow.source.git.commit": git.stdout.strip()} if git.returncode == 0 else {}


def logged_result(project: Project, name: str, split: str) -> tuple[Any, Any]:
    """The labels and predictions of the latest finished run with this name, or id."""
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    client, experiment = _open(project)
    runs = [run.info for run in client.search_runs([experiment], f"metrics.`{split}/hits` >= 0")]
    run = next((info for info in runs if name in (info.run_name, info.run_id)), None)
    if run is None:
        known = few([str(info.run_name) for info in runs]) or "none yet"
        raise YoloforgeError(f"{name} is no file, project or run; the latest runs are {known}")
    with tempfile.TemporaryDirectory() as scratch:
        labels, predictions = (
            read_json(Path(client.download_artifacts(run.run_id, f"{kind}/{split}.json", scratch)))
            for kind in ("labels", "predictions")
        )
    return labels, predictions


def metric_names(names: Iterable[str]) -> dict[str, str]:
    """A distinct name for each class, in the characters that MLflow allows."""
    safe: dict[str, str] = {}
    for number, name in enumerate(names):
        plain = re.sub(r"[^\w -]+", "_", name)[:100]
        safe[name] = f"{plain}.{number}" if not plain or plain in safe.values() else plain
    return safe


def runs_page(project: Project) -> str:
    """The place of this project's runs in MLflow's UI, which otherwise opens on its GenAI pages."""
    _, experiment = _open(project)
    return f"/#/experiments/{experiment}/runs?workflowType=machine_learning"


def ui(project: Project, port: int) -> AbstractContextManager[None]:
    """MLflow's own server, on this project's store."""
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    os.environ["MLFLOW_BACKEND_STORE_URI"] = tracking_uri(project)  # it may hold a password
    address = ["--host", LOOPBACK, "--port", str(port), "--workers", "1"]
    command = [sys.executable, "-m", "mlflow", "server", *address]
    return serving("MLflow", command, port, project.cache / "mlflow.log")
