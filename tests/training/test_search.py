from dataclasses import asdict, replace

import pytest
from support import make_job, small_card

from yoloforge.config import SearchParams, Shape
from yoloforge.errors import ParamsError
from yoloforge.training.checkpoint import Checkpoint, Epoch
from yoloforge.training.search import halve, propose, round_epochs

BASELINE = Shape(depth=1, width=0.25, resolution=96)
GRID = SearchParams(trials=5, depth=(0.5, 1), width=(0.125, 0.25), resolution=(64, 96))


@pytest.fixture
def job_for(easy, tmp_path):
    return lambda shape: make_job(easy, tmp_path, card=small_card(**asdict(shape)))


def test_candidates_are_seeded_and_start_with_the_baseline(job_for):
    def shapes(seed):
        return [trial.shape for trial in propose(BASELINE, GRID, seed, job_for)]

    assert shapes(0) == shapes(0) != shapes(1)
    assert shapes(0)[0] == BASELINE and len(set(shapes(0))) == 5


def test_shapes_that_round_to_one_network_are_tried_once(job_for):
    params = replace(GRID, depth=(0.9, 1, 1.1), width=(0.249, 0.25), resolution=(96,))
    assert len(propose(BASELINE, params, 0, job_for)) == 1


def test_the_budget_rules_shapes_out(job_for):
    everything = propose(BASELINE, replace(GRID, trials=99), 0, job_for)
    budget = 0.99 * everything[0].cost.gflops
    within = propose(BASELINE, replace(GRID, trials=99, max_gflops=budget), 0, job_for)
    assert [t.shape for t in within] == [t.shape for t in everything if t.cost.gflops <= budget]
    with pytest.raises(ParamsError, match=r"cheapest \(depth 0.5, width 0.125, 64 px\)"):
        propose(BASELINE, replace(GRID, max_gflops=1e-6), 0, job_for)


@pytest.mark.parametrize(
    ("trials", "epochs", "ends"), [(1, 4, [4]), (2, 4, [4]), (4, 4, [2, 4]), (5, 12, [3, 6, 12])]
)
def test_rounds(trials, epochs, ends):
    assert round_epochs(trials, epochs) == ends


def test_halving_keeps_the_better_half_of_each_round(job_for):
    trials = propose(BASELINE, GRID, 0, job_for)
    curves = [[5, 5, 5, 5], [1, 9, 9, 9], [6, 6, 6, 6], [4, 7, 7, 4], [2, 9, 9, 9]]
    curve_of = {trial.job.key: curve for trial, curve in zip(trials, curves, strict=True)}
    blank = dict.fromkeys(Epoch.__annotations__, 0)

    def run_round(jobs, until):
        for job in jobs:  # further than asked, as after an earlier search: it must not count
            history = [Epoch(**blank | {"val_ap": ap / 10}) for ap in curve_of[job.key]]
            Checkpoint(history).save(job.checkpoint_path)

    winner = halve(trials, 4, run_round)
    rows = [(row["epochs"], row["status"]) for row in (trial.row(winner) for trial in trials)]
    assert rows == [(2, "stopped"), (1, "stopped"), (4, "winner"), (4, "finished"), (1, "stopped")]
