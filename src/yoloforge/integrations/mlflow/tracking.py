"""Records the MLflow run that the stages share, in the outbox and without loading MLflow.

Stages find it by a hash of all that training depends on, so no output holds a run id. Logging
the same thing twice is harmless, which lets a stage be resumed or run again.
"""

import os
import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

from yoloforge.config.loading import settings_in
from yoloforge.config.schema import Params
from yoloforge.config.search_space import settings_of
from yoloforge.integrations.mlflow.outbox import Outbox, OutboxEntry, Values
from yoloforge.project.paths import Project
from yoloforge.project.search_summary import SearchSummary
from yoloforge.utils.files import digest, read_json


class RunDescription(TypedDict):
    """The content of run.json, by which the stages find their run."""

    key: str
    dataset_hash: str
    params: dict[str, Any]


class Run:
    """Adds to a run's record, which waits in the outbox for an `OutboxSender`."""

    def __init__(self, outbox: Outbox, description: Mapping[str, Any]) -> None:
        self._outbox = outbox
        self._description = description

    def log(self, files: Mapping[str, Path] | None = None, **parts: Any) -> None:
        self._outbox.add(OutboxEntry(run=self._description, **parts), files or {})

    def log_curves(self, rows: Sequence[Values]) -> None:
        """Log each row's values, with its "epoch" as the step."""
        self.log(curves=rows)

    def log_results(self, values: Values) -> None:
        self.log(results=values)

    def log_files(self, *paths: Path) -> None:
        self.log({path.name: path for path in paths})

    def log_result_files(self, labels: Path, predictions: Path) -> None:
        """Log a split's labels and predictions, so that `compare` can score the run again."""
        self.log({f"labels/{labels.name}": labels, f"predictions/{predictions.name}": predictions})

    def log_model(self, file: Path, confidence: float, params: Params) -> None:
        """Log an ONNX file, as one of the run's artifacts and as a model that MLflow can load."""
        settings = _texts(settings_in(params, "export"))
        facts = {"confidence": confidence, "params": settings, "tags": self._description["tags"]}
        self.log({file.name: file}, model=facts)

    def set_tag(self, name: str, value: str) -> None:
        self.log(tags={name: value})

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
        """Log a trial, as a run under this one."""
        description = _described(digest(name), name, params, tags) | {"parent": self._description}
        Run(self._outbox, description).log(curves=curves, results=results, status=status)


def _described(
    key: str, name: str | None, params: Mapping[str, object], tags: Mapping[str, str]
) -> dict[str, Any]:
    return {"key": key, "name": name, "params": _texts(params), "tags": tags}


def _texts(params: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in params.items()}


def log_search(run: Run, search: SearchSummary) -> None:
    """Log each trial as a child run. Only those that finished have a `final_ap` to rank by."""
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
    """Return the settings that training depends on, with each path cut to its last part."""
    settings = settings_in(params, "seed", "model", "anchors", "train")
    settings |= settings_in(params, "pretrain") if params.pretrain.epochs else {}
    for key in settings.keys() & {"model.weights", "pretrain.source"}:
        settings[key] = settings[key] and Path(settings[key]).name
    return settings


@contextmanager
def tracked(
    project: Project, description: Mapping[str, Any] | None = None, name: str | None = None
) -> Iterator[Run]:
    """Open a run, by default the train stage's, whose status follows that of the block."""
    description = description or read_json(project.run)
    params = description["params"]
    dvc_name = os.environ.get("DVC_EXP_NAME")
    if dvc_name:  # an experiment's later settings cannot change, as those of a plain run can
        params = params | settings_in(project.params, "export", "evaluate", "inspect")
    tags = {"dataset_hash": description["dataset_hash"], **_git_tags(project.root)}
    run = Run(Outbox(project), _described(description["key"], name or dvc_name, params, tags))
    run.log(status="RUNNING")
    try:
        yield run
    except BaseException as error:
        run.log(status="KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
        raise
    run.log(status="FINISHED")


def _git_tags(root: Path) -> dict[str, str]:
    git = subprocess.run(
        ["git", "-C", root, "rev-parse", "HEAD"], capture_output=True, text=True, check=False
    )
    return {"mlflow.source.git.commit": git.stdout.strip()} if git.returncode == 0 else {}


def metric_names(names: Iterable[str]) -> dict[str, str]:
    """Return a distinct name for each class, in the characters that MLflow allows."""
    safe: dict[str, str] = {}
    for number, name in enumerate(names):
        plain = re.sub(r"[^\w -]+", "_", name)[:100]
        safe[name] = f"{plain}.{number}" if not plain or plain in safe.values() else plain
    return safe
