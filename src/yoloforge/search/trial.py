"""One candidate of a search, and what became of it."""

from dataclasses import asdict, dataclass, field
from typing import Any

from yoloforge.training.checkpoint import Epoch
from yoloforge.training.job import Job


@dataclass
class Trial:
    """A candidate's short training job, its costs, and its results so far."""

    number: int
    job: Job
    others: dict[str, Any]
    """The trial's value of each setting in `search.others`."""
    costs: dict[str, float]
    """The exported model's `gflops`, `parameters` and, under a budget for it, `latency_ms`."""
    is_baseline: bool
    """Whether the trial is the model of params.yaml."""
    history: list[Epoch] = field(default_factory=list)
    """The training curve, up to the end of the last round that the trial completed."""
    failure: str | None = None

    @property
    def ap(self) -> float:
        """The val AP of the latest epoch."""
        return self.history[-1].val_ap or 0.0

    @property
    def is_finished(self) -> bool:
        return len(self.history) == self.job.params.epochs

    def row(self, status: str) -> dict[str, Any]:
        """Return the trial's settings, costs and score, as columns of search.csv."""
        return {
            "trial": self.number,
            **asdict(self.job.spec.shape),
            **self.others,
            **self.costs,
            "epochs": len(self.history),
            "ap": self.ap if self.history and not self.failure else None,
            "status": status,
        }
