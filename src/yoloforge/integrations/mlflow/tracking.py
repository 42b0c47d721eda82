"""The MLflow run that the stages of one pipeline run share.

Stages find it by a hash of all that training depends on, so no output holds a run id. Logging
the same thing twice is harmless, which lets a stage be resumed or run again.
"""

import os
import re
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from mlflow.exceptions import MlflowException

from yoloforge.config.loading import settings_in
from yoloforge.config.schema import Params
from yoloforge.config.search_space import settings_of
from yoloforge.integrations.mlflow.outbox import Outbox, OutboxEntry, Values
from yoloforge.integrations.mlflow.store import TrackingStore
from yoloforge.project.paths import Project
from yoloforge.utils import console
from yoloforge.utils.files import digest, read_json

_RETRY_S = 30
_REFUSALS = (400, 413, 414, 415, 422)
"""The HTTP statuses that find fault with what was sent."""


class OutboxSender:
    """Empties the outbox into MLflow, whose failure is never that of the work being logged."""

    def __init__(self, project: Project) -> None:
        self._project, self.outbox = project, Outbox(project)
        self._retry_at = 0.0
        self._tried: set[Path] = set()
        """The entries of which a file has failed. They wait for another process."""

    @cached_property
    def store(self) -> TrackingStore:
        return TrackingStore(self._project)

    def deliver(self) -> bool:
        """Whether MLflow has answered, and has all but the files that it failed to take."""
        if time.monotonic() < self._retry_at:
            return False
        try:
            self.outbox.drain(self._deliver)
        except Exception as error:  # of any of the libraries between here and the server
            if not self._retry_at:
                console.warn(
                    f"MLflow did not take the record ({_brief(error)}). It is kept in "
                    f"{self.outbox.folder}, and the next `dvc repro` delivers what is left."
                )
            self._retry_at = time.monotonic() + _RETRY_S
            return False
        return True

    def _deliver(self, entry: OutboxEntry, files: Path) -> bool:
        """Numbers and states wait in order while the server is away. A file holds nothing up."""
        store = self.store
        if files in self._tried:
            return False
        try:
            store.deliver(entry)
        except Exception as error:
            if not _is_refusal(error):
                raise
            console.warn(f"MLflow refuses part of the record, which is left out ({_brief(error)})")
        for file in sorted(path for path in files.rglob("*") if path.is_file()):
            name = file.relative_to(files)
            try:
                store.deliver_file(entry, file, name)
            except Exception as error:
                if not _is_refusal(error):
                    self._tried.add(files)
                    console.warn(
                        f"MLflow did not take {name} ({_brief(error)}). It is kept in "
                        f"{self.outbox.folder}, for the next `dvc repro` to try again."
                    )
                    continue
                console.warn(f"MLflow refuses {name}, which is left out ({_brief(error)})")
            file.unlink()
        return files not in self._tried


def _is_refusal(error: Exception) -> bool:
    """Whether the server would give that answer again, however long we waited."""
    if (response := getattr(error, "response", None)) is not None:
        return getattr(response, "status_code", None) in _REFUSALS
    if not isinstance(error, MlflowException):
        return False
    # MLflow has no code of its own for a proxy's answer, and gives its status in the message.
    is_proxys = any(f"failed with error code {status} " in error.message for status in _REFUSALS)
    return is_proxys or error.error_code in ("INVALID_PARAMETER_VALUE", "ENDPOINT_NOT_FOUND")


def _brief(error: BaseException) -> str:
    """Its first cause, without the password that an address may hold."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return re.sub(r"//[^/\s]*@", "//", str(error)).partition("\n")[0][:300]


class Run:
    def __init__(self, sender: OutboxSender, description: Mapping[str, Any]) -> None:
        self._sender, self._description = sender, description

    @property
    def name(self) -> str | None:
        """Once MLflow has the run."""
        if not self._sender.deliver():
            return None
        return self._sender.store.run(self._description).run_name

    def log(self, files: Mapping[str, Path] | None = None, **parts: Any) -> None:
        self._sender.outbox.add(OutboxEntry(run=self._description, **parts), files or {})
        self._sender.deliver()

    def log_curves(self, rows: Sequence[Values]) -> None:
        """Each row's values, at the step of its "epoch"."""
        self.log(curves=rows)

    def log_results(self, values: Values) -> None:
        self.log(results=values)

    def log_files(self, *paths: Path) -> None:
        self.log({path.name: path for path in paths})

    def log_result_files(self, labels: Path, predictions: Path) -> None:
        """So that `compare` can score this run again, on later labels."""
        self.log({f"labels/{labels.name}": labels, f"predictions/{predictions.name}": predictions})

    def log_model(self, file: Path, confidence: float, params: Params) -> None:
        """An ONNX file, as one of the run's artifacts and as a model that MLflow can load."""
        own = _texts(settings_in(params, "export"))
        facts = {"confidence": confidence, "params": own, "tags": self._description["tags"]}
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
        """A trial, as a run under this one."""
        description = _described(digest(name), name, params, tags) | {"parent": self._description}
        Run(self._sender, description).log(curves=curves, results=results, status=status)


def _described(
    key: str, name: str | None, params: Mapping[str, object], tags: Mapping[str, str]
) -> dict[str, Any]:
    return {"key": key, "name": name, "params": _texts(params), "tags": tags}


def _texts(params: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in params.items()}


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
    """By default the run that the train stage described. Its status follows that of the block."""
    description, dvc_name = description or read_json(project.run), os.environ.get("DVC_EXP_NAME")
    params, tags = description["params"], {"dataset_hash": description["dataset_hash"]}
    if dvc_name:  # whose later settings cannot change, as those of a plain run can
        params = params | settings_in(project.params, "export", "evaluate", "inspect")
    described = _described(description["key"], name or dvc_name, params, tags | _git_tags())
    (run := Run(OutboxSender(project), described)).log(status="RUNNING")
    try:
        yield run
    except BaseException as error:
        run.log(status="KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
        raise
    run.log(status="FINISHED")


def _git_tags() -> dict[str, str]:
    git = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=False)
    return {"mlflow.source.git.commit": git.stdout.strip()} if git.returncode == 0 else {}


def metric_names(names: Iterable[str]) -> dict[str, str]:
    """A distinct name for each class, in the characters that MLflow allows."""
    safe: dict[str, str] = {}
    for number, name in enumerate(names):
        plain = re.sub(r"[^\w -]+", "_", name)[:100]
        safe[name] = f"{plain}.{number}" if not plain or plain in safe.values() else plain
    return safe
