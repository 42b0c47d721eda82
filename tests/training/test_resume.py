"""Checkpoints, and faults in the loop. Those that need several workers are in tests/cluster."""

import errno
import shutil
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest
import torch
from support import CPU, easy_dataset, ingest, make_job, stopped_at

from yoloforge.config.schema import AugmentParams
from yoloforge.errors import MachineError, ModelError
from yoloforge.evaluation.collapse import collapse
from yoloforge.training import loop
from yoloforge.training.checkpoint import Checkpoint, CheckpointStore, Epoch
from yoloforge.training.devices import best_device
from yoloforge.training.loop import train
from yoloforge.training.step import Step


def result(job, device=CPU, until=None):
    list(train(job, device, until))
    return job.checkpoints.latest()


def files(job):
    return sorted(job.checkpoints.folder.iterdir())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_run_resumed_inside_an_epoch_ends_with_the_same_bytes(easy, tmp_path, device):
    if device == "cuda" and best_device().type != "cuda":
        pytest.skip("needs a GPU")
    params = {"epochs": 6, "batch": 4, "augment": AugmentParams(multi_scale=0.5)}
    straight, resumed = (make_job(easy, tmp_path / name, **params) for name in "ab")
    device = torch.device(device)
    for step in (4, 14):  # of 24, of which the last 7 have no mosaic
        assert list(stopped_at(step, resumed)(device))[-1].steps_done == step
    assert next(train(resumed, device)).steps_done == 15
    assert result(resumed, device).to_bytes() == result(straight, device).to_bytes()


def test_other_inputs_start_afresh_and_leave_the_old_state(easy, tmp_path):
    doubled = tuple(
        tuple((2 * w, 2 * h) for w, h in level) for level in make_job(easy, None).spec.anchors
    )
    job = make_job(easy, tmp_path, epochs=2)
    job = replace(job, spec=replace(job.spec, anchors=doubled))
    first = result(job, until=1)
    for other in (
        replace(job, seed=1),
        replace(job, params=replace(job.params, lr=0.001)),
        make_job(easy, tmp_path, epochs=2),
    ):
        assert next(train(other, CPU)).steps_done == 1
        assert result(other, until=1).history != first.history
    assert next(train(replace(job, code="edited"), CPU)).steps_done == 1
    assert next(train(replace(job, checkpoint_seconds=5), CPU)).steps_done == first.steps + 1
    result(job)
    assert job.best_network().spec.anchors == doubled


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-9] + b"x" * 9, lambda b: b""])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(easy, tmp_path, capsys, damage):
    job = make_job(easy, tmp_path, epochs=4)
    *_, whole = (result(job, until=epoch) for epoch in (1, 2, 4))
    _, last = files(job)
    last.write_bytes(damage(last.read_bytes()))
    assert next(train(job, CPU)).steps_done == 5 and "damaged" in capsys.readouterr().err
    assert result(job).to_bytes() == whole.to_bytes()


def test_a_full_disk_is_named_and_keeps_the_last_checkpoint(easy, tmp_path, monkeypatch):
    def half_written(path, content):
        with path.open("wb") as file:
            file.write(content[:99])
        raise OSError(errno.ENOSPC, "No space left on device")

    result(job := make_job(easy, tmp_path, epochs=2), until=1)
    before = files(job)
    monkeypatch.setattr(Path, "write_bytes", half_written)
    with pytest.raises(MachineError, match="the disk is full"):
        result(job)
    assert files(job) == before and job.checkpoints.latest().steps == 2


@pytest.mark.parametrize(("cost_s", "steps"), [(0, [30, 60, 90, 100]), (4, [30, 100])])
def test_it_saves_every_30_seconds_or_as_often_as_costs_a_twentieth(
    easy, tmp_path, monkeypatch, cost_s, steps
):
    clock = [0]
    saved = []

    def tick(seconds):
        clock[0] += seconds

    monkeypatch.setattr(loop, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    monkeypatch.setattr(Step, "__call__", lambda *_: tick(1))
    monkeypatch.setattr(
        CheckpointStore, "put", lambda _, state: (saved.append(state.steps), tick(cost_s))
    )
    result(make_job(easy, tmp_path, epochs=50, val_every=50))
    assert saved == steps


def test_two_runs_of_one_job_and_one_of_other_images_do_not_disturb_each_other(easy, tmp_path):
    source = easy_dataset(tmp_path / "source", {"train": 9, "val": 2, "test": 1})
    dataset = shutil.copytree(easy, tmp_path / "dataset")
    cache = tmp_path / "cache"
    job = replace(make_job(dataset, cache, epochs=10), checkpoint_seconds=0)
    first = train(job, CPU)
    second = train(job, CPU)
    next(first)
    list(islice(second, 9))
    shutil.rmtree(dataset / "train")
    result(make_job(ingest(source, tmp_path / "other"), cache, epochs=1))
    list(second)
    job.checkpoints.keep_only_result()
    list(first)
    alone = result(make_job(easy, tmp_path / "alone", epochs=10))
    assert job.checkpoints.latest().history == alone.history


def poison(monkeypatch, is_bad):
    """Makes the images of some steps NaN."""
    learn = Step._learn
    steps = iter(range(10**6))
    monkeypatch.setattr(
        Step,
        "_learn",
        lambda self, images, *rest: learn(
            self, images * torch.nan if is_bad(next(steps)) else images, *rest
        ),
    )


def test_a_bad_step_reaches_no_part_of_a_checkpoint(easy, tmp_path, monkeypatch):
    """Its box in half precision cannot arise: test_step.py holds the loss to float32."""
    job = make_job(easy, tmp_path, epochs=2, batch=4)
    list(stopped_at(5, job)(CPU))
    before = job.checkpoints.latest().step_state
    with monkeypatch.context() as patch:
        poison(patch, lambda step: True)
        list(stopped_at(6, job)(CPU))
    after = job.checkpoints.latest().step_state
    assert {name for name in before if not before[name].equal(after[name])} == {
        "counters",
        "undone_in_a_row",
    }
    assert [epoch.skipped_steps for epoch in result(job).history] == [0, 1]


def test_repeated_bad_steps_stop_the_run_with_the_reason(tmp_path, monkeypatch):
    source = easy_dataset(tmp_path / "source", {"train": 60, "val": 1, "test": 1})
    dataset = ingest(source, tmp_path / "dataset")
    with pytest.raises(ModelError, match=r"^epoch 1: most steps .* lower train\.lr"):
        result(make_job(dataset, tmp_path, lr=1e30))
    poison(monkeypatch, lambda step: True)
    with pytest.raises(ModelError, match=r"^step 25: the last 25 steps had no finite gradient"):
        result(make_job(dataset, tmp_path, batch=2))


def test_after_a_collapse_the_best_weights_are_kept_and_it_is_flagged(easy, tmp_path):
    job = make_job(easy, tmp_path, epochs=100, val_every=10)
    good = result(job, until=90)
    wrecked = {name: good.step_state[name] * 0.01 for name in ("weights", "ema_weights")}
    files(job)[-1].unlink()
    job.checkpoints.put(replace(good, step_state=good.step_state | wrecked))
    scores = [epoch.val_ap for epoch in result(job).history]
    assert f"in epoch {good.best.epoch}" in collapse(scores) and not collapse(scores[:90])
    kept = job.best_network().state_dict()
    assert all(kept[name].equal(tensor) for name, tensor in good.best_weights.items())


@pytest.mark.parametrize(
    ("scores", "stops"),
    [
        ([0.1, 0.3, 0.2, 0.3], True),
        ([0.1, 0.3, 0.2], False),
        ([0.3, None, None], False),
        ([0.3, None, None, 0.2], True),
        ([0.002, 0.001, 0, 0], False),
    ],
)
def test_patience_runs_out_only_on_a_score_and_after_learning(easy, scores, stops):
    blank = dict.fromkeys(Epoch.__annotations__, 0)
    history = [Epoch(**blank | {"epoch": n, "val_ap": ap}) for n, ap in enumerate(scores, 1)]
    assert Checkpoint(history).has_reached(99, make_job(easy, None, patience=2).params) == stops
