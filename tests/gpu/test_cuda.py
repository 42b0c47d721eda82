"""What `make gpu-check` tests. Without a GPU it runs on the CPU, with simulated graphs.

It needs neither the tests' shared builders nor the libraries that those import.
"""

import gc
from dataclasses import replace

import numpy as np
import pytest
import torch
from simulated_cuda import SimulatedCuda

from yoloforge.config.catalogue import ASSIGNERS_OF
from yoloforge.config.schema import ArchConfig, AugmentParams, LossParams, SpeedParams, TrainParams
from yoloforge.inference.batched import postprocess_on_device
from yoloforge.inference.postprocessing import SCORING_CONFIDENCE, postprocess
from yoloforge.models.network import Network
from yoloforge.project.choices import suggest
from yoloforge.project.choices.forecast import Workload
from yoloforge.structures.window import Window
from yoloforge.training import devices
from yoloforge.training.cuda_graphs import GraphedStep, graphed_where_possible
from yoloforge.training.loader.batch_loader import BatchLoader
from yoloforge.training.loader.cached_dataset import CachedDataset, Labels
from yoloforge.training.loader.sampler import Sampler
from yoloforge.training.memory import Footprint
from yoloforge.training.optim.optimisers import orthogonalise
from yoloforge.training.optim.schedule import Schedule
from yoloforge.training.step import Step

DEVICE = devices.best_device()
CPU = torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"
needs_a_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")

WORK = Workload([0, 1, 3, 9] * 10, classes=3, val_images=0)
SMALL = ArchConfig(width=0.125, depth=0.5, resolution=128, aux=True)
HEADS = {
    "yolov7": {},
    "yolov2": {"name": "yolov2"},
    "yolox": {"name": "yolox-nano"},
    "anchor-free": {"anchor_free": True},
}
INIT_MODEL = replace(suggest.usual_params(devices.Hardware.here()).model, resolution=128)
OVER_A_BACKBONE = replace(SMALL, backbone=suggest.BACKBONE, aux=False)
SIDES = [64, 64, 64, 96, 96, 96, 64, 96]  # each graph comes back after the other has run


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    return None if ON_GPU else SimulatedCuda(monkeypatch)


@pytest.fixture
def split(tmp_path):
    (tmp_path / "pixels").write_bytes(np.random.default_rng(0).bytes(40 * 128 * 128 * 3))
    return CachedDataset(None, 128, Labels.random(WORK.box_counts, 3, 128), tmp_path / "pixels")


def settings(assigner=None, batch=4, **speed):
    loss = LossParams(assigner=assigner)
    augment = AugmentParams(mixup=0.5)
    return TrainParams(batch=batch, loss=loss, augment=augment, speed=SpeedParams(**speed))


def trained(split, arch, params, sides, device=DEVICE, tell=pytest.fail):
    """Return a `Step` that has trained once at each of `sides`. By default a fallback fails."""
    devices.prepare(device, deterministic=True)
    torch.manual_seed(0)
    spec = WORK.spec(arch)
    schedule = Schedule(100, 0.008)
    loader = BatchLoader(split, Sampler.of(params, spec, 40, 0), 0, device)
    step = Step(Network(spec), loader.buffer, params, schedule)
    run_step = graphed_where_possible(step, params, device, tell)
    if params.speed.cuda_graphs and not ON_GPU:
        run_step = GraphedStep(run_step, tell)
    for index, (side, draw) in enumerate(zip(sides, loader.draws(0), strict=False)):
        run_step(draw, schedule.rates(index).to(device), side)
    return step


def assert_graphs_give_the_plain_steps_bytes(split, arch, assigner, bfloat16):
    plain, replayed = (
        trained(split, arch, settings(assigner, cuda_graphs=on, mixed_precision=bfloat16), SIDES)
        for on in (False, True)
    )
    torch.testing.assert_close(replayed.state(), plain.state(), rtol=0, atol=0)
    assert plain.state()["updates"] == len(SIDES)


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("arch", [INIT_MODEL, OVER_A_BACKBONE], ids=["coco", "backbone"])
def test_the_models_of_init_train_the_same_as_a_graph(split, arch, bfloat16):
    assert_graphs_give_the_plain_steps_bytes(split, replace(arch, aux=bfloat16), None, bfloat16)


@pytest.mark.parametrize(
    ("head", "assigner", "bfloat16"),
    [(head, name, False) for head, names in ASSIGNERS_OF.items() for name in names]
    + [(head, None, True) for head in HEADS],
)
def test_every_loss_trains_the_same_as_a_graph(split, head, assigner, bfloat16):
    arch = replace(SMALL, **HEADS[head])
    assert_graphs_give_the_plain_steps_bytes(split, arch, assigner, bfloat16)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_losses_are_near_those_of_the_plain_step_on_the_cpu(split, bfloat16):
    on_device = trained(split, INIT_MODEL, settings(mixed_precision=bfloat16), [128] * 3)
    plain = trained(split, INIT_MODEL, settings(cuda_graphs=False), [128] * 3, CPU)
    torch.testing.assert_close(on_device.counters[:3].cpu(), plain.counters[:3], rtol=0.1, atol=0)


def test_muon_is_right_where_tf32_is_forced_on():
    torch.manual_seed(0)
    spiky = torch.randn(4, 64, 1) ** 3 * torch.randn(4, 1, 576) + 1e-3 * torch.randn(4, 64, 576)
    torch.set_float32_matmul_precision("high" if ON_GPU else "medium")
    try:
        (update,) = orthogonalise([spiky.to(DEVICE)])
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.linalg.matrix_norm(update.cpu(), 2).max() < 1.3


def test_nms_on_the_device_keeps_what_the_predictor_does():
    torch.manual_seed(0)
    corners = 100 * torch.rand(3, 900, 2)
    boxes = torch.cat([corners, corners + 25], -1)
    scores = torch.rand(3, 900, 3) ** 8
    spec = WORK.spec(SMALL)
    windows = [Window((640, 360), (128, 128))] * 3
    batched = postprocess_on_device(boxes.to(DEVICE), scores.to(DEVICE), windows, spec)
    for detections, *outputs in zip(batched, boxes.numpy(), scores.numpy(), windows, strict=True):
        assert list(detections) == list(postprocess(*outputs, spec, SCORING_CONFIDENCE))


@needs_a_gpu
def test_no_copy_lands_on_images_that_a_slow_step_still_reads(split):
    sampler = Sampler.of(TrainParams(), ArchConfig(resolution=128), 40, 0)
    loader = BatchLoader(split, sampler, 0, DEVICE)
    seen = []
    for _, draw in zip(range(40), loader.draws(0), strict=False):
        torch.cuda._sleep(10**7)
        seen.append((draw.images, loader.buffer.batches.flatten(0, 1)[draw.buffer_rows]))
    for images, pixels in seen:
        assert pixels.cpu().flatten(0, 1).equal(split.read(images.flatten().tolist()))


def peak_bytes(split, arch, params, sides):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    trained(split, arch, params, [side for side in sides for _ in range(4)])
    return torch.cuda.max_memory_reserved() - before


@needs_a_gpu
def test_many_sizes_take_the_memory_of_the_largest(split):
    def peak(sides):
        return peak_bytes(split, INIT_MODEL, settings(batch=8), sides)

    peak([640])  # libraries keep what they run_step on first use
    assert peak([384, 512, 640, 608, 416, 576, 384, 512, 640]) < 1.3 * peak([640])


@needs_a_gpu
@pytest.mark.parametrize("bfloat16", [False, True])
def test_a_step_fits_the_memory_that_init_allows_for_it(split, bfloat16):
    arch = replace(INIT_MODEL, resolution=640)
    params = settings(batch=8, mixed_precision=bfloat16 and devices.has_bfloat16(DEVICE))
    footprint = Footprint.of(WORK.spec(arch), params, WORK.box_counts)
    context_bytes = 3 * 10**8  # which the allocator does not count
    assert peak_bytes(split, arch, params, [640]) + context_bytes < footprint.min_gpu_bytes(8)


@needs_a_gpu
@pytest.mark.parametrize(
    ("backbone", "words"),
    [("edgenext_xx_small", "without CUDA graphs"), ("pvt_v2_b2_li", "not repeat to the bit")],
)
def test_a_backbone_that_rules_out_graphs_or_determinism_trains_and_says_so(split, backbone, words):
    fallbacks = []
    step = trained(
        split, replace(SMALL, backbone=backbone), settings(), [128] * 5, tell=fallbacks.append
    )
    assert step.state()["updates"] == 5
    assert words in " ".join(fallbacks)


@needs_a_gpu
def test_compiled_losses_are_near_the_plain_ones(split):
    """Compiling takes minutes, so `make gpu-check` leaves this test out."""
    compiled, plain = (
        trained(split, SMALL, settings(compile=on), [128] * 5) for on in (True, False)
    )
    torch.testing.assert_close(compiled.counters[:3], plain.counters[:3], rtol=0.05, atol=0)
