"""What a run does where it cannot have graphs or determinism, and how much memory graphs hold."""

import warnings

import pytest
import torch
from simulated_cuda import SimulatedCuda
from support import CPU, make_job, small_spec

from yoloforge.config.schema import TrainParams
from yoloforge.models.network import Network
from yoloforge.training import cuda_graphs
from yoloforge.training.cuda_graphs import GraphedStep
from yoloforge.training.loader.sampler import Sampler
from yoloforge.training.loop import train

DRAW = Sampler.of(TrainParams(), small_spec(), 8, seed=0).draw(0)
SCHEDULE_VALUES = torch.ones(3)


@pytest.fixture
def cuda(monkeypatch):
    return SimulatedCuda(monkeypatch)


@pytest.mark.parametrize(
    ("backbone", "is_captured"),
    [("mobilenetv4_conv_small_050", True), ("edgenext_xx_small", False)],
)
def test_a_backbone_that_copies_from_the_host_goes_without_graphs(cuda, backbone, is_captured):
    """The meta device stands in for the GPU, so that a copy from the host shows."""
    backbone = Network(small_spec(backbone=backbone)).backbone.to("meta")
    fallbacks = []
    images = torch.empty(2, 3, 64, 64, device="meta")
    graphed = GraphedStep(lambda *_: backbone(images), fallbacks.append)
    for _ in range(3):
        graphed(DRAW, SCHEDULE_VALUES, 64)
    assert len(cuda.graphs) == is_captured
    assert ["without CUDA graphs" in line for line in fallbacks] == ([] if is_captured else [True])


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_step_that_cannot_be_captured_is_still_taken_once(cuda, monkeypatch, is_foreseen):
    if not is_foreseen:
        monkeypatch.setattr(cuda_graphs, "_syncs_with_host", lambda work: work())
    total = torch.zeros(1)
    fallbacks = []
    graphed = GraphedStep(lambda _, values, side: total.add_(values[0]).item(), fallbacks.append)
    for number, side in enumerate([64] * 5 + [96] * 5, 1):
        graphed(DRAW, number * SCHEDULE_VALUES, side)
    assert total == 55
    assert len(fallbacks) == 1
    assert ("stream is capturing" in fallbacks[0]) != is_foreseen


@pytest.mark.parametrize("seed", range(5))
def test_graphs_of_many_sizes_hold_the_memory_of_the_largest(cuda, seed):
    """The step below models PyTorch's allocator.

    A memory pool lives while any of its graphs does, serves captures alone, and takes new blocks
    for a capture that is larger than those before it.
    """
    peaks = []
    eager = []

    def step(_, __, side):
        if cuda.capturing and side > max(cuda.capturing.pool, default=0):
            cuda.capturing.pool.append(side)
        held = {id(graph.pool): graph.pool for graph in cuda.graphs}.values()
        eager.append(not cuda.capturing)
        peaks.append(sum(block**2 for pool in held for block in pool) + eager[-1] * side**2)

    sides = 320 + 32 * torch.randint(11, [200], generator=torch.Generator().manual_seed(seed))
    graphed = GraphedStep(step, pytest.fail)
    for side in sides.repeat_interleave(3).tolist():
        graphed(DRAW, SCHEDULE_VALUES, side)
    assert max(peaks) == 640**2
    assert sum(eager) == 11 * cuda_graphs.WARM_UP_STEPS
    assert len(peaks) < 120  # the rest of the 600 steps are replays


def test_a_network_with_no_deterministic_kernel_trains_and_says_so(easy, tmp_path, monkeypatch):
    """`put_` has no deterministic kernel on a CPU either."""

    def forward(network, images):
        return plain(network, images.clone().put_(torch.tensor([0]), torch.tensor([0.0])))

    plain = Network.forward
    job = make_job(easy, tmp_path, epochs=2)
    monkeypatch.setattr(Network, "forward", forward)
    torch.use_deterministic_algorithms(True)
    try:
        with warnings.catch_warnings(record=True) as caught:
            fallbacks = [line for progress in train(job, CPU) for line in progress.went_without]
    finally:
        torch.use_deterministic_algorithms(False)
    assert fallbacks == ["training will not repeat to the bit: put_ has no deterministic kernel"]
    assert len(job.checkpoints.latest().history) == 2
    assert not caught
