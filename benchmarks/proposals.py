"""Whether Optuna's TPE, proposing in rounds, finds better settings than the search's random draws.

Real searches would take days to tell the two apart. So this trains a small model with many draws
from four ranges, fits a Gaussian process to their val AP, and repeats both methods on that.
It needs `pip install optuna scikit-learn`.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import optuna
from search import FROM_SCRATCH, project_at, train_in_full
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from yoloforge.search.ablation.statistics import difference
from yoloforge.utils import console
from yoloforge.utils.processes import run_program

RANGES = {
    "train.lr": (0.002, 0.1),
    "train.weight_decay": (0.005, 0.5),
    "train.momentum": (0.5, 0.97),
    "train.augment.zoom": (0.05, 0.7),
}
TRAININGS = 40
REPEATS = 60
IN_A_ROUND = 4
SEED_NOISE = 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("dataset", type=Path)
    arguments = parser.parse_args()
    shape = {"depth": 0.5, "width": 0.25, "resolution": 128}
    settings = FROM_SCRATCH | {"train.epochs": 8}
    settings |= {f"model.{name}": value for name, value in shape.items()}
    settings |= {f"search.{name}": [value] for name, value in shape.items()}
    settings["search.others"] = {key: {"from": a, "to": b} for key, (a, b) in RANGES.items()}
    folder = arguments.work.resolve() / "proposals"
    trained = train_in_full(
        project_at(folder, arguments.dataset.resolve(), settings, "anchors"), TRAININGS
    )

    points = [
        [math.log(draw[key] / low) / math.log(high / low) for key, (low, high) in RANGES.items()]
        for draw, _ in trained
    ]
    kernel = ConstantKernel() * Matern([1] * len(RANGES), nu=2.5) + WhiteKernel(0.05)
    surface = GaussianProcessRegressor(kernel, normalize_y=True).fit(
        points, [ap for _, ap in trained]
    )
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    rows = []
    for trials in (8, 16, 32):
        at_random, proposed = (
            [winner_ap(surface.predict, trials, random_trials, seed) for seed in range(REPEATS)]
            for random_trials in (trials, IN_A_ROUND)
        )
        gain = difference(proposed, at_random)
        rows.append((trials, np.mean(at_random), np.mean(proposed), gain.mean, gain.margin))
    console.table(["trials", "random", "TPE", "gain", "95% margin"], rows)


def winner_ap(true_ap: Callable, trials: int, random_trials: int, seed: int) -> float:
    """Simulate one search, and return the true AP of the candidate that seemed the best."""
    sampler = optuna.samplers.TPESampler(n_startup_trials=random_trials, seed=seed)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    rng = np.random.default_rng(seed)
    for _ in range(trials // IN_A_ROUND):
        asked = [study.ask() for _ in range(IN_A_ROUND)]
        points = [[trial.suggest_float(key, 0, 1) for key in RANGES] for trial in asked]
        for trial, ap in zip(asked, true_ap(points), strict=True):
            study.tell(trial, ap + rng.normal(0, SEED_NOISE))
    return float(true_ap([[study.best_params[key] for key in RANGES]])[0])


if __name__ == "__main__":
    run_program(main)
