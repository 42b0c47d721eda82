"""CUDA's ways of going faster, beside the plain step. With --noconftest, it needs no Ray or DVC."""

import gc
from dataclasses import replace

import numpy as np
import pytest
import torch

from yoloforge.config import (
    ASSIGNERS_OF,
    AugmentParams,
    Design,
    LossParams,
    SpeedParams,
    TrainParams,
)
from yoloforge.models.card import Card
from yoloforge.models.families import FAMILIES, rescaled
from yoloforge.models.network import Network
from yoloforge.training import devices
from yoloforge.training.decoded import DecodedSplit, Labels
from yoloforge.training.graphs import replayed_where_possible
from yoloforge.training.pool import Feed
from yoloforge.training.sampling import Sampler
from yoloforge.training.schedule import Schedule
from yoloforge.training.step import Step

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

HEADS = {"yolov7": {}, "yolov2": {"name": "yolov2"}, "anchor-free": {"anchor_free": True}}
SIDES = [96, 96, 96, 128, 128, 128, 96, 128] * 3  # each graph comes back after the other has run


@pytest.fixture
def split(tmp_path):
    (tmp_path / "pixels").write_bytes(np.random.default_rng(0).bytes(40 * 128 * 128 * 3))
    return DecodedSplit(None, 128, Labels.made_up([0, 1, 3, 9] * 10, 3, 128), tmp_path / "pixels")


def trained(split, sides, device="cuda", head="yolov7", assigner=None, **speed):
    design = Design(width=0.25, resolution=128, aux=True, **HEADS[head])
    family, device = FAMILIES[design.name], torch.device(device)
    card = Card.of(design, ("a", "b", "c"), rescaled(family.anchors, family.resolution, 128))
    params = TrainParams(loss=LossParams(assigner=assigner), speed=SpeedParams(**speed))
    params = replace(params, augment=AugmentParams(mixup=0.5))
    devices.prepare(device, deterministic=True)
    torch.manual_seed(0)
    feed, schedule = Feed(split, Sampler.of(params, card, 40, 0), 0, device), Schedule(100, 0.008)
    step = Step(Network(card), feed.pool, params, schedule)
    take = replayed_where_possible(step, params, device)
    for index, (side, draw) in enumerate(zip(sides, feed.draws(0), strict=False)):
        take(draw, schedule.rates(index).to(device), side)
    return step


@pytest.mark.parametrize("precision", [False, True])
@pytest.mark.parametrize(
    ("head", "assigner"), [(head, name) for head, names in ASSIGNERS_OF.items() for name in names]
)
def test_graphs_give_the_plain_steps_bytes(split, head, assigner, precision):
    plain, replayed = (
        trained(split, SIDES, "cuda", head, assigner, cuda_graphs=on, mixed_precision=precision)
        for on in (False, True)
    )
    torch.testing.assert_close(replayed.state(), plain.state(), rtol=0, atol=0)
    assert replayed.counters.equal(plain.counters) and plain.state()["updates"] == len(SIDES)


def test_rising_sizes_take_the_memory_of_the_last(split):
    def peak(sides):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        trained(split, [side for side in sides for _ in range(4)])
        return torch.cuda.max_memory_reserved() - before

    peak([640])  # libraries keep what they take on first use
    assert peak(range(384, 641, 32)) < 1.3 * peak([640])


@pytest.mark.parametrize("speed", [{}, {"mixed_precision": True}, {"compile": True}])
def test_losses_are_near_those_on_the_cpu(split, speed):
    ours, plain = trained(split, [128] * 5, **speed), trained(split, [128] * 5, "cpu")
    torch.testing.assert_close(ours.counters[:3].cpu(), plain.counters[:3], rtol=0.05, atol=0)


def test_no_copy_lands_on_images_that_a_slow_step_still_reads(split):
    sampler = Sampler.of(TrainParams(), Design(resolution=128), 40, 0)
    feed, seen = Feed(split, sampler, 0, torch.device("cuda")), []
    for _, draw in zip(range(40), feed.draws(0), strict=False):
        torch.cuda._sleep(10**7)
        seen.append((draw.images, feed.pool.batches.flatten(0, 1)[draw.places]))
    for images, pixels in seen:
        assert pixels.cpu().flatten(0, 1).equal(split.read(images.flatten().tolist()))
