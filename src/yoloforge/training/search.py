"""Successive halving over model shapes (Jamieson and Talwalkar, 2016), in synchronous rounds.

A round ends only when all its trials have, so the winner does not depend on which was quicker.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import product
from typing import Any

from yoloforge.config import SearchParams, Shape
from yoloforge.errors import ParamsError
from yoloforge.models.cost import Cost, cost_of
from yoloforge.training.checkpoint import Checkpoint, Epoch
from yoloforge.training.job import Job

RunRound = Callable[[Sequence[Job], int], None]
"""Trains each job up to an epoch, leaving the result in its checkpoint."""


@dataclass
class Trial:
    number: int
    shape: Shape
    job: Job
    cost: Cost
    history: list[Epoch] = field(default_factory=list)

    @property
    def ap(self) -> float | None:
        return self.history[-1].val_ap if self.history else None

    def row(self, winner: "Trial") -> dict[str, Any]:
        outcome = "finished" if len(self.history) == len(winner.history) else "stopped"
        return {
            "trial": self.number,
            **asdict(self.shape),
            "gflops": round(self.cost.gflops, 4),
            "parameters": self.cost.deploy_parameters,
            "epochs": len(self.history),
            "ap": self.ap,
            "status": "winner" if self is winner else outcome,
        }


def propose(
    baseline: Shape, params: SearchParams, seed: int, job_for: Callable[[Shape], Job]
) -> list[Trial]:
    """The baseline, then shapes from the grid in a seeded order, all distinct and within budget."""
    grid = [
        Shape(depth=depth, width=width, resolution=resolution)
        for depth, width, resolution in product(params.depth, params.width, params.resolution)
    ]
    random.Random(seed).shuffle(grid)
    trials: list[Trial] = []
    seen, too_costly = set(), []
    for shape in [baseline, *grid]:
        job = job_for(shape)
        if (network := (job.card.blueprint, shape.resolution)) in seen:
            continue
        seen.add(network)
        cost = cost_of(job.card)
        if cost.gflops > (params.max_gflops or math.inf):
            too_costly.append((cost.gflops, str(shape)))
            continue
        trials.append(Trial(len(trials), shape, job, cost))
        if len(trials) == params.trials:
            break
    if not trials:
        gflops, cheapest = min(too_costly)
        raise ParamsError(
            f"no shape fits search.max_gflops of {params.max_gflops:g}; the cheapest ({cheapest}) "
            f"takes {gflops:.3g} GFLOPs. Raise the budget, or search smaller shapes"
        )
    return trials


def round_epochs(trials: int, epochs: int) -> list[int]:
    """The epoch at which each round ends. Each has half the trials of the last, down to two."""
    rounds = max(1, math.ceil(math.log2(trials)))
    return [math.ceil(epochs / 2**left) for left in reversed(range(rounds))]


def halve(trials: list[Trial], epochs: int, run_round: RunRound) -> Trial:
    """Gives the winner. Each trial's history is filled as far as it got."""
    alive = trials
    for until in round_epochs(len(trials), epochs):
        run_round([trial.job for trial in alive], until)
        for trial in alive:
            trial.history = Checkpoint.load(trial.job.checkpoint_path).history[:until]
        alive = sorted(alive, key=lambda t: (-(t.ap or 0), t.cost.gflops, t.number))
        alive = alive[: math.ceil(len(alive) / 2)]
    return alive[0]
