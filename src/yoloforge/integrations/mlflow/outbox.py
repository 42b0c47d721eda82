"""What is to be logged to MLflow. It waits on disk, in order, for as long as MLflow is away."""

import os
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from yoloforge.project.paths import Project
from yoloforge.utils.files import read_json, write_json

FORMAT = 1

Values = Mapping[str, float | None]


@dataclass(frozen=True, kw_only=True)
class OutboxEntry:
    """Some of a run's record. Delivering it twice adds nothing."""

    run: Mapping[str, Any]
    """`key`, `name`, `params` and `tags`, and perhaps `parent`, which is the same again."""
    curves: Sequence[Values] = ()
    results: Values = field(default_factory=dict)
    tags: Mapping[str, str] = field(default_factory=dict)
    model: Mapping[str, Any] | None = None
    """If its one file is a model: its `confidence`, and the `params` and `tags` of its lineage."""
    status: str | None = None
    time_ms: int = field(default_factory=lambda: time.time_ns() // 10**6)


class Outbox:
    """A server has its own, so that a shell without its address does not take its entries."""

    def __init__(self, project: Project) -> None:
        has_server = bool(os.environ.get("MLFLOW_TRACKING_URI"))
        self.folder = project.outbox / ("server" if has_server else "own")
        self._lock = FileLock(project.outbox / "lock")

    def waiting(self) -> list[Path]:
        return sorted(path.parent for path in self.folder.glob("*/entry.json"))

    def add(self, entry: OutboxEntry, files: Mapping[str, Path]) -> None:
        """`files` are by their place among the run's artifacts."""
        with self._lock:
            for earlier in self.waiting() if files else ():  # or it could land on top of the new
                if _entry_in(earlier).run["key"] == entry.run["key"]:
                    for name in files:
                        (earlier / "files" / name).unlink(missing_ok=True)
            last = max((int(path.name) for path in self.folder.glob("[0-9]*")), default=0)
            folder = self.folder / f"{last + 1:09}"
            for name, path in files.items():
                (copy := folder / "files" / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
            write_json(folder / "entry.json", {"format": FORMAT, "entry": asdict(entry)})

    def drain(self, deliver: Callable[[OutboxEntry, Path], bool]) -> None:
        """`deliver` says whether it is done with the entry. If it raises, the rest wait too."""
        with self._lock:
            for folder in self.waiting():
                if deliver(_entry_in(folder), folder / "files"):
                    (folder / "entry.json").unlink()
                    shutil.rmtree(folder)


def _entry_in(folder: Path) -> OutboxEntry:
    return OutboxEntry(**read_json(folder / "entry.json")["entry"])
