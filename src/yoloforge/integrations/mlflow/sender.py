"""Empties the outbox into MLflow. As a program, it does so beside a stage, until that ends."""

import re
import select
import sys
import time
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from mlflow.exceptions import MlflowException

from yoloforge.integrations.mlflow.outbox import Outbox, OutboxEntry
from yoloforge.integrations.mlflow.store import TrackingStore
from yoloforge.project.paths import Project
from yoloforge.utils import console
from yoloforge.utils.processes import run_program

_POLL_S = 0.2
_RETRY_S = 30
_REFUSALS = (400, 413, 414, 415, 422)
"""The HTTP statuses that find fault with what was sent."""


class OutboxSender:
    """Empties the outbox into MLflow, whose failure is never that of the work being logged."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self.outbox = Outbox(project)
        self.last_run: Mapping[str, Any] | None = None
        """The description of the run that the last delivered entry was for."""
        self._retry_at = 0.0
        self._tried: set[Path] = set()
        """The entries with a file that MLflow failed to take. They wait for another process."""

    @cached_property
    def store(self) -> TrackingStore:
        return TrackingStore(self._project)

    def deliver(self) -> bool:
        """Send what is waiting. Return whether MLflow has it, but for files that it failed on."""
        if time.monotonic() < self._retry_at:
            return False
        try:
            # The store opens before the outbox is locked, since a new one takes seconds.
            self.outbox.drain(partial(self._deliver, self.store))
        except Exception as error:  # of any of the libraries between here and the server
            if not self._retry_at:
                console.warn(
                    f"MLflow did not take the record ({_brief(error)}). It is kept in "
                    f"{self.outbox.folder}, and the next `dvc repro` delivers what is left."
                )
            self._retry_at = time.monotonic() + _RETRY_S
            return False
        return True

    def _deliver(self, store: TrackingStore, entry: OutboxEntry, files: Path) -> bool:
        """Send one entry, and return whether it is done with.

        Numbers and states wait in order while the server is away. A file holds nothing up.
        """
        self.last_run = entry.run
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
    """Return whether the server would give that answer again, however long we waited."""
    if (response := getattr(error, "response", None)) is not None:
        return getattr(response, "status_code", None) in _REFUSALS
    if not isinstance(error, MlflowException):
        return False
    # MLflow has no code of its own for a proxy's answer, and gives its status in the message.
    is_from_proxy = any(
        f"failed with error code {status} " in error.message for status in _REFUSALS
    )
    return is_from_proxy or error.error_code in ("INVALID_PARAMETER_VALUE", "ENDPOINT_NOT_FOUND")


def _brief(error: BaseException) -> str:
    """Describe an error by its first cause, without the password that an address may hold."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return re.sub(r"//[^/\s]*@", "//", str(error)).partition("\n")[0][:300]


def _send_until_stdin_closes(*, announce: bool) -> None:
    sender = OutboxSender(Project())
    is_last = False
    while not is_last:
        is_last = bool(select.select([sys.stdin], [], [], _POLL_S)[0])
        is_delivered = sender.deliver()
    if announce and is_delivered and sender.last_run:
        console.say(f"MLflow has this as the run {sender.store.run(sender.last_run).run_name}.")


if __name__ == "__main__":
    run_program(lambda: _send_until_stdin_closes(announce="--announce" in sys.argv))
