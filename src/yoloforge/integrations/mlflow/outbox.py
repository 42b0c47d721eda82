"""What is to be logged to MLflow. It waits on disk, in order, for as long as MLflow is away."""

import glob
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from yoloforge.project.paths import Project
from yoloforge.utils.files import read_versioned, write_json

FORMAT = 1

Values = Mapping[str, float | None]


@dataclass(frozen=True, kw_only=True)
class OutboxEntry:
    """Some of a run's record. Delivering it twice adds nothing."""

    run: Mapping[str, Any]
    """The run's `key`, `name`, `params` and `tags`, and for a child run those of its `parent`."""
    curves: Sequence[Values] = ()
    results: Values = field(default_factory=dict)
    tags: Mapping[str, str] = field(default_factory=dict)
    model: Mapping[str, Any] | None = None
    """The `confidence`, `params` and `tags` of the model, where its one file is a model."""
    status: str | None = None
    time_ms: int = field(default_factory=lambda: time.time_ns() // 10**6)


class Outbox:
    """A project's waiting entries.

    Those for a server lie apart, so that a shell without its address does not take them.
    """

    def __init__(self, project: Project) -> None:
        has_server = bool(os.environ.get("MLFLOW_TRACKING_URI"))
        self.folder = project.outbox / ("server" if has_server else "own")
        self._lock = FileLock(project.outbox / "lock")

    def waiting(self) -> list[Path]:
        return sorted(path.parent for path in self.folder.glob("*/entry.json"))

    def add(self, entry: OutboxEntry, files: Mapping[str, Path]) -> None:
        """Store an entry with copies of its files, which are named by their artifact paths."""
        with self._lock:
            # An earlier version of a file that is still waiting could land on top of the new one.
            for name in files:
                for earlier in self.folder.glob(f"*/files/{glob.escape(name)}"):
                    folder = self.folder / earlier.relative_to(self.folder).parts[0]
                    is_whole = (folder / "entry.json").exists()
                    if is_whole and _entry_in(folder).run["key"] == entry.run["key"]:
                        earlier.unlink()
            last = max((int(path.name) for path in self.folder.glob("[0-9]*")), default=0)
            folder = self.folder / f"{last + 1:09}"
            for name, path in files.items():
                (copy := folder / "files" / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
            write_json(folder / "entry.json", {"format": FORMAT, "entry": asdict(entry)})

    def drain(self, deliver: Callable[[OutboxEntry, Path], bool]) -> None:
        """Remove each entry for which `deliver` returns true. If it raises, the rest wait too."""
        with self._lock:
            for folder in self.waiting():
                if deliver(_entry_in(folder), folder / "files"):
                    (folder / "entry.json").unlink()
                    shutil.rmtree(folder)


@contextmanager
def sending(project: Project, *, announce: bool) -> Iterator[None]:
    """Empty the outbox during a block and at its end. With `announce`, print the run's name.

    Another process does it, so that MLflow loads on another core while the block works.
    """
    command = [sys.executable, "-P", "-m", f"{__package__}.sender"]
    command += ["--announce"] if announce else []
    # In a group of its own, it outlives Ctrl-C and records that the run was killed.
    with subprocess.Popen(command, cwd=project.root, stdin=subprocess.PIPE, process_group=0):
        yield


def _entry_in(folder: Path) -> OutboxEntry:
    return OutboxEntry(**read_versioned(folder / "entry.json", FORMAT)["entry"])
