from types import SimpleNamespace

import joblib
import pytest
import torch

from yoloforge.config import AugmentParams, ModelParams, Params, TrainParams
from yoloforge.data.records import Label
from yoloforge.training import suggest
from yoloforge.training.forecast import Pace, Workload
from yoloforge.training.mirrors import mirrored_pair


@pytest.mark.parametrize(
    "pair",
    [
        ("left", "right"),
        ("Turn Left", "turn_right"),
        ("leftHand", "RightHand"),
        ("keepleft", "keepright"),
        ("eye_L", "eye_R"),
        ("LKnee", "RKnee"),
        ("L1", "R1"),
        ("lwrist", "rwrist"),
        ("lankle", "rankle"),
        ("12_turn_left", "13_right_turn"),
        ("left lower lobe", "right upper lobe"),
        ("door_fl", "door_fr"),
        ("main gauche", "main droite"),
        ("左转", "右转"),
    ],
)
def test_names_that_tell_left_from_right_are_found(pair):
    assert mirrored_pair(["car", pair[1], "traffic light", pair[0]]) == pair


def test_other_names_are_not():
    assert mirrored_pair(["light", "right", "lock", "rock", "leftovers", "bright"]) is None


@pytest.mark.parametrize(
    ("cores", "given", "wanted"),
    [
        (1, {}, (1, 8)),
        (2, {}, (2, 8)),
        (64, {}, (4, 16)),
        (2, {"batch": 4}, (1, 4)),
        (4, {"batch": 15}, (3, 15)),
        (2, {"batch": 3, "workers": 3}, (3, 3)),
    ],
)
def test_workers_and_batch_fit_the_cores_and_each_other(monkeypatch, cores, given, wanted):
    monkeypatch.setattr(joblib, "cpu_count", lambda: cores)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    images = [SimpleNamespace(size=(640, 480), labels=[Label("a", (0, 0, 50, 50), False)])] * 100
    names = [f"train.{name}" for name in given]
    chosen = suggest.for_data(images, Params(train=TrainParams(**given)), names, None)
    assert (chosen["train.workers"], chosen["train.batch"]) == wanted


def test_each_minute_more_buys_a_minute_of_steps():
    pace = Pace(0.02, 0.08 / 256**2, Workload([1] * 80, classes=1, val_images=0))  # 1 s an epoch
    train = TrainParams(batch=8, augment=AugmentParams(first_size=1))
    params = Params(model=ModelParams(resolution=256), train=train)
    short, long = (suggest.epochs_within(minutes, params, pace) for minutes in (5, 25))
    assert long - short == 0.95 * 20 * 60 and suggest.epochs_within(0.1, params, pace) == 1
