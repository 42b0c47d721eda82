"""A run's state between epochs. It lives in the cache, under a hash of all the run's inputs."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from yoloforge import console
from yoloforge.files import write_bytes

FORMAT = 1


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
    """Of the other boxes, those that the assigner gave no slot."""


@dataclass
class Checkpoint:
    history: list[Epoch] = field(default_factory=list)
    step_state: dict[str, Tensor] = field(default_factory=dict)
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    @property
    def best(self) -> Epoch:
        """The epoch of the highest val AP, and the latest such."""
        return max(reversed(self.history), key=lambda epoch: epoch.val_ap or 0)

    def save(self, path: Path) -> None:
        groups = {"step": self.step_state, "best": self.best_weights}
        tensors = {
            f"{group}/{name}": tensor.cpu().contiguous()
            for group, members in groups.items()
            for name, tensor in members.items()
        }
        header = {"format": FORMAT, "history": [asdict(epoch) for epoch in self.history]}
        write_bytes(path, save(tensors, {"yoloforge": json.dumps(header)}))

    @classmethod
    def keep_only_result(cls, path: Path) -> None:
        """Drops what only resuming needs."""
        replace(cls.load(path), step_state={}).save(path)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        """An empty checkpoint where there is none to resume from."""
        if not path.exists():
            return cls()
        try:
            with safe_open(path, "pt") as file:
                header = json.loads(file.metadata()["yoloforge"])
            tensors = load_file(path)
        except SafetensorError as error:
            console.warn(f"{path} is damaged ({error}); training starts afresh")
            return cls()

        def group(prefix: str) -> dict[str, Tensor]:
            return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

        return cls([Epoch(**row) for row in header["history"]], group("step/"), group("best/"))
