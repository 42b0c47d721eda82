import shutil
from dataclasses import asdict, replace

import pytest
from support import write

from yoloforge.config.loading import assign, check_params
from yoloforge.config.schema import Params
from yoloforge.config.search_space import draws
from yoloforge.data.shards import Split
from yoloforge.errors import ParamsError
from yoloforge.models.anchors import box_sizes, choose_anchors
from yoloforge.project.jobs import JobFactory
from yoloforge.project.paths import Project
from yoloforge.search.candidates import propose
from yoloforge.search.latency import latency_ms
from yoloforge.utils.files import write_json
from yoloforge.utils.gpus import Gpus

GRID = {"trials": 5, "depth": [0.5, 1], "width": [0.125, 0.25], "resolution": [64, 96]}
ONE_SHAPE = {"trials": 99, "depth": [1], "width": [0.25], "resolution": [96]}


def params_of(search, **settings):
    document = {"model": {"width": 0.25, "resolution": 96}, "anchors": {"generations": 0}}
    assign(document, {"search": GRID | search, **settings})
    return check_params(document, "test")


@pytest.fixture
def candidates(easy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "params.yaml", asdict(params_of({})))
    project = Project()
    shutil.copytree(easy, project.dataset)
    sizes = box_sizes(Split(easy, "train"))
    write_json(project.anchors, choose_anchors(sizes, project.params, None))
    jobs = JobFactory(project)

    def of(search, latency=pytest.fail, **settings):
        return propose(params_of(search, **settings), jobs.job, latency)

    return of


def shapes_of(proposal):
    return [trial.job.spec.shape for trial in proposal.trials]


def test_candidates_are_seeded_start_with_the_baseline_and_only_grow_with_more_trials(candidates):
    five = candidates({})
    others = candidates({}, seed=1)
    all_ = candidates({"trials": 99})
    assert shapes_of(five) == shapes_of(all_)[:5] != shapes_of(others)
    assert len(set(shapes_of(all_))) == len(all_.trials) == 8
    assert str(shapes_of(five)[0]) == "depth 1, width 0.25, 96 px"
    assert [trial.is_baseline for trial in five.trials] == [True, False, False, False, False]


def test_settings_that_make_one_network_are_tried_once(candidates):
    idle = {
        "train.loss": {"assigner": ["simota"], "aux": [0.1, 1]},
        "model": {"partial_aux": [True, False]},
    }
    search = {"depth": [0.9, 1, 1.1], "width": [0.249, 0.25], "others": idle}
    assert len(candidates(ONE_SHAPE | search).trials) == 1


def test_each_searched_value_reaches_the_job(candidates):
    others = {
        "train.lr": {"from": 0.001, "to": 0.1},
        "model.name": ["yolov2", "yolov7-tiny"],
        "train": {"augment": {"mosaic": [0, 0.5]}},
    }
    trials = candidates({"trials": 8, "others": others}).trials
    for trial in trials:
        spec = trial.job.spec
        train = trial.job.params
        assert list(trial.others.values()) == [spec.name, train.augment.mosaic, train.lr]
        assert len(spec.anchors) == (1 if spec.name == "yolov2" else 3)
    assert len({t.job.params.lr for t in trials}) == 8
    assert {t.job.spec.name for t in trials} == {"yolov2", "yolov7-tiny"}


def test_anchors_follow_the_resolution(candidates):
    at = {t.job.spec.resolution: t.job.spec.anchors for t in candidates({"trials": 99}).trials}
    assert at[96][2][2] == pytest.approx([1.5 * side for side in at[64][2][2]], rel=1e-3)


def test_combinations_that_cannot_be_trained_are_counted(candidates):
    others = {"model.anchor_free": [False, True], "train.loss.assigner": ["static", "atss"]}
    proposal = candidates(ONE_SHAPE | {"others": others})
    pairs = {tuple(trial.others.values()) for trial in proposal.trials}
    assert pairs == {(False, "simota"), (False, "static"), (True, "atss")}
    assert proposal.conflicts.total() == 2
    assert all("cannot learn from" in r for r in proposal.conflicts)


@pytest.mark.parametrize("cost", ["gflops", "parameters"])
def test_a_budget_rules_shapes_out_before_they_are_timed(candidates, cost):
    everything = candidates({"trials": 99}).trials
    timed = []
    budget = type(everything[0].costs[cost])(0.99 * everything[0].costs[cost])
    search = {"trials": 99, f"max_{cost}": budget, "max_latency_ms": 1}
    proposal = candidates(search, lambda spec: timed.append(spec.shape) or 1)
    within = [trial for trial in everything if trial.costs[cost] <= budget]
    near_it_first = sorted(within, key=lambda trial: trial.costs[cost] < budget / 2)
    assert shapes_of(proposal) == [trial.job.spec.shape for trial in near_it_first]
    assert timed[1:] == shapes_of(proposal)
    assert proposal.over_budget == 8 - len(proposal.trials) > 0
    assert not proposal.trials[0].is_baseline
    assert proposal.baseline_costs[cost] > budget


def test_if_nothing_fits_the_smallest_shape_is_priced(candidates):
    least = min(trial.costs["gflops"] for trial in candidates({"trials": 99}).trials)
    with pytest.raises(ParamsError, match=rf"\(depth 0.5, width 0.125, 64 px\) takes {least} GF"):
        candidates({"max_gflops": 1e-6})


def test_compound_scaling_moves_all_three_together(candidates):
    proposal = candidates(
        {"compound_steps": [-2, 0, 1]}, **{"model.width": 1, "model.resolution": 320}
    )
    assert [
        str(t.job.spec.shape) for t in sorted(proposal.trials, key=lambda t: t.costs["gflops"])
    ] == [
        "depth 0.694, width 0.826, 256 px",
        "depth 1, width 1, 320 px",
        "depth 1.2, width 1.1, 384 px",
    ]


def test_ranges_are_even_on_a_log_scale_unless_they_start_at_zero():
    ranges = {"train.lr": {"from": 1e-4, "to": 1}, "train.momentum": {"from": 0, "to": 0.8}}
    drawn = list(draws(params_of({"others": ranges})))
    for key, (low, middle, high) in zip(ranges, [(1e-4, 0.01, 1), (0, 0.4, 0.8)], strict=True):
        values = sorted(draw[key] for draw in drawn)
        assert low <= values[0] and values[-1] <= high
        assert sum(v < middle for v in values) / len(values) == pytest.approx(0.5, abs=0.03)


def test_a_vast_space_is_drawn_from_without_being_listed():
    names = ("mosaic", "mixup", "zoom", "flip", "saturation", "brightness", "plain_ending")
    others = {f"train.augment.{name}": [n / 100 for n in range(50)] for name in names}
    params = replace(Params(), search=replace(Params().search, others=others))
    assert len({tuple(draw.values()) for draw in draws(params)}) > 1000


def test_timing_on_a_gpu_that_is_not_there_fails_at_once(monkeypatch, tmp_path):
    monkeypatch.setattr("yoloforge.training.devices.find_gpus", Gpus)
    with pytest.raises(ParamsError, match="this machine has none"):
        latency_ms(None, "gpu", tmp_path / "latencies.json")
