import weakref

import pytest
from simulated_cuda import tensors_in
from support import CPU, small_spec
from torch.utils._python_dispatch import TorchDispatchMode

from yoloforge.config.schema import ArchConfig, AugmentParams, SpeedParams, TrainParams
from yoloforge.models.network import Network
from yoloforge.project.choices.forecast import Workload
from yoloforge.training.loader.batch_loader import DeviceImageBuffer
from yoloforge.training.loader.cached_dataset import Labels
from yoloforge.training.loader.sampler import Sampler
from yoloforge.training.memory import Footprint
from yoloforge.training.optim.schedule import Schedule
from yoloforge.training.step import Step


class Peak(TorchDispatchMode):
    """A context that records the most bytes that the tensors made inside it hold at once."""

    def __init__(self):
        super().__init__()
        self.alive = weakref.WeakSet()
        self.now = 0
        self.most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for storage in (tensor.untyped_storage() for tensor in tensors_in(result)):
            if storage not in self.alive:
                self.alive.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, count):
        self.now += count
        self.most = max(self.most, self.now)


@pytest.mark.parametrize(
    ("changes", "boxes", "bfloat16"),
    [
        ({"name": "yolov7", "depth": 0.5, "aux": True}, 7, False),
        ({"backbone": "mobilenetv4_conv_small_050", "anchor_free": True}, 7, True),
        ({}, 300, False),
    ],
)
def test_a_real_step_takes_no_more_than_is_counted_and_over_half(
    monkeypatch, changes, boxes, bfloat16
):
    monkeypatch.setattr("yoloforge.training.step.has_bfloat16", lambda _: True)
    spec = small_spec(20, resolution=192, **changes)
    counts = [boxes, 1] * 4
    params = TrainParams(batch=4, speed=SpeedParams(mixed_precision=bfloat16))
    with Peak() as peak:
        buffer = DeviceImageBuffer(Labels.random(counts, 20, 192), 192, 4, CPU)
        schedule = Schedule(9, 0.01)
        step = Step(Network(spec), buffer, params, schedule)
        step(Sampler.of(params, spec, 8, 0).draw(0), schedule.rates(0), 192)
    assert 0.5 < peak.most / Footprint.of(spec, params, counts).total(4) <= 1


def test_the_estimate_is_for_the_largest_multi_scale_size():
    def gigabytes(multi_scale):
        params = TrainParams(augment=AugmentParams(multi_scale=multi_scale))
        spec = Workload([], 80, 0).spec(ArchConfig(name="yolov7"))
        return Footprint.of(spec, params, [7]).total(16) / 1e9

    assert 18 < gigabytes(0) < 27
    assert 2 < gigabytes(0.5) / gigabytes(0) < 1.5**2
