from types import SimpleNamespace

import pytest

from yoloforge.config.schema import AugmentParams, ModelParams, Params, TrainParams
from yoloforge.data.records import Label
from yoloforge.errors import ParamsError
from yoloforge.project.choices import suggest
from yoloforge.project.choices.flip_safety import mirrored_pair
from yoloforge.project.choices.forecast import StepTimeModel, Workload
from yoloforge.training.devices import Hardware
from yoloforge.utils.gpus import Gpu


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


def test_names_that_only_resemble_left_and_right_are_no_pair():
    assert mirrored_pair(["light", "right", "lock", "rock", "leftovers", "bright"]) is None


def batching_for(hardware, model=None, **given):
    """Return the workers, batch and accumulation that `init` chooses."""
    images = [SimpleNamespace(size=(1280, 960), labels=[Label("a", (0, 0, 50, 50), False)])] * 100
    names = [f"train.{name}" for name in given] + [f"model.{name}" for name in model or {}]
    train = TrainParams(**{"batch": 24} | given)
    params = Params(model=ModelParams(**model or {}), train=train)
    chosen = suggest.for_data(images, params, names, 10, hardware)
    return chosen["train.workers"], chosen["train.batch"], chosen.get("train.accumulate", 1)


@pytest.mark.parametrize(
    ("cores", "given", "wanted"),
    [
        (1, {}, (1, 8, 1)),
        (2, {}, (2, 8, 1)),
        (64, {}, (4, 16, 1)),
        (2, {"batch": 4}, (1, 4, 1)),
        (4, {"batch": 15}, (3, 15, 1)),
        (2, {"batch": 3, "workers": 3}, (3, 3, 1)),
        (2, {"accumulate": 3}, (2, 24, 3)),
        (4, {"batch": 30, "accumulate": 2}, (3, 30, 2)),
    ],
)
def test_workers_and_batch_fit_the_cores_and_each_other(cores, given, wanted):
    assert batching_for(Hardware(cores, (), has_bfloat16=False), **given) == wanted


def gpu_of(gigabytes, has_bfloat16=False):
    return Hardware(8, (Gpu(0, "a GPU", gigabytes * 10**9, has_bfloat16),), has_bfloat16)


@pytest.mark.parametrize(
    ("hardware", "model", "given", "wanted"),
    [
        (gpu_of(80, has_bfloat16=True), {}, {}, (1, 32, 1)),
        (gpu_of(16), {}, {}, (1, 16, 1)),
        (gpu_of(24), {"name": "yolov7"}, {}, (1, 8, 1)),  # 16 images keep 18 GB of activations
        (gpu_of(24, has_bfloat16=True), {"name": "yolov7"}, {}, (1, 16, 1)),
        (gpu_of(12), {"name": "yolov7"}, {}, (1, 8, 2)),
        (gpu_of(12), {"name": "yolov7"}, {"batch": 24, "workers": 2}, (2, 24, 3)),
    ],
)
def test_the_batch_fits_the_model_and_the_gpus_memory(hardware, model, given, wanted):
    assert batching_for(hardware, model, **given) == wanted


@pytest.mark.parametrize(
    ("hardware", "minutes", "name", "side", "is_frozen"),
    [
        (Hardware(2, (), has_bfloat16=True), 2.5, "yolox-nano", 416, True),
        (Hardware(2, (), has_bfloat16=True), 10, "yolox-nano", 512, True),
        (Hardware(8, (), has_bfloat16=True), 60, "yolox-tiny", 512, False),
        (gpu_of(24, has_bfloat16=True), 10, "yolox-s", 640, False),
    ],
)
def test_the_coco_start_and_its_recipe_suit_the_hardware(hardware, minutes, name, side, is_frozen):
    assert suggest.coco_start(hardware, minutes) == name
    images = [SimpleNamespace(size=(1280, 960), labels=[Label("a", (0, 0, 100, 100), False)])] * 100
    params = Params(model=ModelParams(name=name, weights=name))
    chosen = suggest.for_data(images, params, ["model.weights"], minutes, hardware)
    assert chosen["model.resolution"] == side
    assert ("train.freeze" in chosen) == is_frozen != chosen["train.speed.mixed_precision"]


def test_a_model_that_no_batch_fits_is_refused():
    with pytest.raises(ParamsError, match="does not fit a GPU of 4 GB, even 2 images at a time"):
        batching_for(gpu_of(4), {"name": "yolov7", "resolution": 1280})


def test_each_minute_more_buys_a_minute_of_steps():
    pace = StepTimeModel(
        0.02, 0.08 / 256**2, Workload([1] * 80, classes=1, val_images=0)
    )  # 1 s an epoch
    train = TrainParams(batch=8, augment=AugmentParams(first_size=1))
    params = Params(model=ModelParams(resolution=256), train=train)
    short, long = (suggest.epochs_within(minutes, params, pace) for minutes in (5, 25))
    assert long - short == 0.95 * 20 * 60
    assert suggest.epochs_within(0.1, params, pace) == 1
