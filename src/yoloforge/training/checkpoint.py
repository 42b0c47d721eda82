"""A run's state between two steps, and the folder that keeps its latest two."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch
from safetensors.torch import load, save
from torch import Tensor

from yoloforge.config.schema import TrainParams
from yoloforge.errors import ModelError
from yoloforge.evaluation.collapse import LEARNT
from yoloforge.utils import console
from yoloforge.utils.files import write_bytes

FORMAT = 2

_SUFFIX = ".safetensors"


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """One row of the training curve."""

    epoch: int
    lr: float
    box_loss: float
    objectness_loss: float
    class_loss: float
    val_ap: float | None
    val_ap50: float | None
    skipped_steps: int
    """Steps that were undone because their gradient was not finite."""
    overflow_boxes: int
    """Boxes that did not fit the fixed count, and were ignored."""
    unmatched_share: float | None = None
    """The fraction of the remaining boxes to which the assigner gave no slot."""


@dataclass
class Checkpoint:
    """A run's training curve, its best weights, and the state that resuming needs."""

    history: list[Epoch] = field(default_factory=list)
    step_state: dict[str, Tensor] = field(default_factory=dict)
    """The weights, EMA and optimiser state. A finished run drops them."""
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    """The EMA's state dict at the `best` epoch."""
    steps: int = 0
    """The number of steps done, which is all that the schedule and the sampler depend on."""

    @property
    def best(self) -> Epoch:
        """The epoch with the highest val AP. Of several that tie, it is the latest."""
        return max(reversed(self.history), key=lambda epoch: epoch.val_ap or 0)

    def has_reached(self, epoch: int, params: TrainParams) -> bool:
        """Return whether the run has finished `epoch`, or early stopping has ended it.

        Patience counts only once the model has begun to learn.
        """
        if len(self.history) >= epoch:
            return True
        if not (params.patience and self.history and self.history[-1].val_ap is not None):
            return False
        first_best = max(self.history, key=lambda row: row.val_ap or 0)
        waited = len(self.history) - first_best.epoch
        return (first_best.val_ap or 0) >= LEARNT and waited >= params.patience

    def to_bytes(self) -> bytes:
        """Serialise as safetensors, with the plain values as JSON in a tensor named `header`."""
        header = {"format": FORMAT, "steps": self.steps, "history": list(map(asdict, self.history))}
        groups = {"step": self.step_state, "best": self.best_weights}
        tensors = {
            f"{group}/{name}": tensor.cpu().contiguous()
            for group, members in groups.items()
            for name, tensor in members.items()
        }
        text = torch.frombuffer(bytearray(json.dumps(header), "ascii"), dtype=torch.uint8)
        return save(tensors | {"header": text})

    @classmethod
    def from_bytes(cls, content: bytes) -> "Checkpoint":
        """Read what `to_bytes` wrote. Raise `ModelError` if it is of another format."""
        tensors = load(content)
        header = json.loads(tensors["header"].numpy().tobytes())
        if (version := header.get("format")) != FORMAT:
            raise ModelError(f"the checkpoint has format {version}, and this reads {FORMAT}")

        def group(prefix: str) -> dict[str, Tensor]:
            return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

        history = [Epoch(**row) for row in header["history"]]
        return cls(history, group("step/"), group("best/"), header["steps"])


class CheckpointStore:
    """A folder that keeps the latest two checkpoints of one job.

    Each file is named by its step and its hash, and is never changed. So damage shows, and two
    runs of one job can share the folder without a lock.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def latest(self) -> Checkpoint:
        """Return the latest intact checkpoint, or an empty one. Damaged files are deleted."""
        while names := self._names():
            with suppress(FileNotFoundError):  # another run has replaced the file with a later one
                content = self._read(names[-1])
                if _digest(content) in names[-1]:
                    return self._parse(content)
                instead = "going back to the one before" if names[:-1] else "starting afresh"
                console.warn(f"{self.folder / names[-1]} is damaged; {instead}")
                self._delete(names[-1])
        return Checkpoint()

    def saved_steps(self) -> int:
        """Return the latest checkpoint's number of steps, from its file's name alone."""
        return max((int(name.partition("-")[0]) for name in self._names()), default=0)

    def put(self, checkpoint: Checkpoint) -> str:
        """Save a checkpoint, delete all but the latest two, and return the new file's name."""
        content = checkpoint.to_bytes()
        name = f"{checkpoint.steps:09}-{_digest(content)}{_SUFFIX}"
        self._write(name, content)
        self._remove(self._names()[:-2])
        return name

    def keep_only_result(self) -> None:
        """Drop from a finished run's checkpoint the state that only resuming needs."""
        latest = self.latest()
        if latest.step_state:
            resumable = self._names()
            result = self.put(replace(latest, step_state={}))
            self._remove([name for name in resumable if name != result])

    def _parse(self, content: bytes) -> Checkpoint:
        try:
            return Checkpoint.from_bytes(content)
        except ModelError as error:
            raise ModelError(
                f"{self.folder}: {error}; use the release of yoloforge that wrote it, or delete "
                "the folder to train afresh"
            ) from None

    def _names(self) -> list[str]:
        """Return the checkpoints' file names, oldest first, without half-written files."""
        return sorted(name for name in self._list() if name[0].isdigit())

    def _remove(self, names: list[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                self._delete(name)

    def _list(self) -> list[str]:
        return [path.name for path in self.folder.glob(f"*{_SUFFIX}")]

    def _read(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def _write(self, name: str, content: bytes) -> None:
        write_bytes(self.folder / name, content)

    def _delete(self, name: str) -> None:
        (self.folder / name).unlink()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
