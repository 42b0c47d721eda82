import random
from dataclasses import replace

import pytest
from support import make_job

from yoloforge.errors import ModelError
from yoloforge.search.halving import halve, round_ends, rounds, scored_epochs
from yoloforge.search.result import SearchResult
from yoloforge.search.trial import Trial
from yoloforge.training.checkpoint import Checkpoint, Epoch

BLANK = Epoch(**dict.fromkeys(Epoch.__annotations__, 0))


@pytest.fixture
def searched(easy, tmp_path):
    """A function that runs a search over trials with given val APs at epochs 1 to 4, in percent.

    A trial whose curve ends early fails.
    """

    def search(curves, plan, costs=None):
        trials = [
            Trial(n, make_job(easy, tmp_path, seed=n, epochs=4), {}, {"gflops": cost}, n == 0)
            for n, cost in enumerate(costs or [1] * len(curves))
        ]

        def run_round(jobs, until):
            # Each gets its whole curve, as after an earlier search. Later epochs must not count.
            for job in jobs:
                history = [replace(BLANK, val_ap=ap / 100) for ap in curves[job.seed]]
                job.checkpoints.put(Checkpoint(history, steps=until))
            return {job.key: "diverged" for job in jobs if len(curves[job.seed]) < until}

        halve(trials, plan, run_round)
        return trials

    return search


def statuses(trials, val_boxes=10**9):
    rows = map(SearchResult.of(trials, "gflops", val_boxes).row, trials)
    return [(row["status"], row["epochs"]) for row in rows]


@pytest.mark.parametrize(
    ("trials", "epochs", "steps", "plan"),
    [
        (1, 4, 100, [(1, 4)]),
        (4, 4, 100, [(4, 4)]),
        (6, 1, 100, [(6, 1)]),
        (5, 4, 100, [(5, 2), (4, 4)]),
        (18, 16, 25, [(18, 4), (8, 8), (4, 16)]),
        (18, 16, 24, [(18, 8), (4, 16)]),  # 96 steps are too few to judge by
        (64, 32, 50, [(64, 2), (32, 4), (16, 8), (8, 16), (4, 32)]),
    ],
)
def test_rounds_halve_the_trials_as_far_as_the_epochs_allow(trials, epochs, steps, plan):
    assert rounds(trials, round_ends(epochs, steps)) == plan


def test_any_number_of_trials_reads_only_epochs_that_are_scored():
    for epochs in range(1, 70):
        ends = round_ends(epochs, 40)
        scored = scored_epochs(ends)
        for trials in (1, 5, 12, 40, 1000):
            *cuts, last = (until for _, until in rounds(trials, ends))
            assert last == epochs
            assert {last, *cuts, *(-(-c // 2) for c in cuts)} <= set(scored)


def test_the_baseline_and_a_slow_learner_go_on_and_a_flat_one_stops(searched):
    baseline = [1, 1, 1, 1]
    slow = [5, 30, 50, 60]
    flat = [35, 35, 99, 99]
    good = [40, 45, 50, 50]
    trials = searched([baseline, flat, slow, good], [(4, 2), (3, 4)])
    assert statuses(trials) == [("finished", 4), ("stopped", 2), ("winner", 4), ("finished", 4)]


def test_failed_trials_make_room_for_others_and_never_win(searched):
    trials = searched([[9], [90, 90, 90], [5, 5, 5, 5], [4, 4, 4, 4]], [(4, 2), (2, 4)])
    assert statuses(trials) == [("failed", 0), ("failed", 2), ("winner", 4), ("stopped", 2)]
    assert trials[1].row("failed")["ap"] is None
    with pytest.raises(ModelError, match=r"no trial of the search finished:\n  trial 0: diverged"):
        statuses(searched([[9], [9]], [(2, 4)]))


def test_the_cheapest_within_noise_wins_and_more_val_boxes_mean_less_noise(searched):
    trials = searched([[ap] * 4 for ap in (50, 49.5, 40, 49.9)], [(4, 4)], costs=[3, 2, 1, 4])
    winners = [
        SearchResult.of(trials, "gflops", boxes).winner.number for boxes in (5, 1000, 100_000)
    ]
    assert winners == [2, 1, 0]


@pytest.mark.parametrize("seed", range(5))
def test_the_front_is_the_finished_trials_that_none_dominates(searched, seed):
    rng = random.Random(seed)
    curves = [[rng.randrange(9) for _ in range(4)] for _ in range(12)]
    trials = searched(curves, [(12, 2), (8, 4)], [rng.randrange(1, 6) for _ in curves])
    points = {(t.costs["gflops"], t.ap) for t in trials if len(t.history) == 4}
    kept = {
        (c, a) for c, a in points if not any(c2 <= c and a2 >= a for c2, a2 in points - {(c, a)})
    }
    front = SearchResult.of(trials, "gflops", 9).front
    assert [(t.costs["gflops"], t.ap) for t in front] == sorted(kept)
