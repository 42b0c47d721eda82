import copy
import math
from dataclasses import replace

import pytest
import torch
from support import CPU, HEADS, PAIRINGS, make_job, small_card
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from yoloforge.config import AugmentParams, LossParams
from yoloforge.models.blocks import Conv
from yoloforge.models.network import Network
from yoloforge.training.optimiser import FlatModel, Optimiser, orthogonalise
from yoloforge.training.pool import Pool
from yoloforge.training.schedule import Schedule
from yoloforge.training.step import COUNTERS, Step

META = torch.device("meta")
SCHEDULE = Schedule(steps=100, lr=0.008)


def make_step(job, device):
    pool = Pool.load(job.split("train"), job.card.resolution, job.cache, device)
    return Step(Network(job.card), pool, job.params, SCHEDULE)


def take(step, job, index, device=CPU):
    step(job.sampler.draw(index).to(device), SCHEDULE.rates(index).to(device), 64)


class Trace(TorchDispatchMode):
    """Every operation, with the shape and device of each tensor that goes in or comes out."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [t for t in tree_leaves((args, kwargs, result)) if isinstance(t, torch.Tensor)]
        self.operations.append((function, [(t.shape, t.device) for t in tensors]))
        return result


@pytest.mark.parametrize(("head", "assigner"), PAIRINGS)
def test_the_whole_step_has_no_host_sync_or_changing_shape(easy, tmp_path, head, assigner):
    """A meta tensor has no values, so `.item()`, `if`, `nonzero` or indexing by a mask raises."""
    loss = LossParams(assigner=assigner, per_level=assigner != "simota", label_smoothing=0.1)
    card, augment = (
        small_card(aux=True, depth=0.5, **HEADS[head]),
        AugmentParams(mosaic=0.5, mixup=0.5),
    )
    job = make_job(easy, tmp_path, card=card, loss=loss, augment=augment)
    step, traces = make_step(job, META), []
    for index in range(2):
        draw, rates = job.sampler.draw(index).to(META), SCHEDULE.rates(index).to(META)
        with Trace() as trace:
            step(draw, rates, 64)
        traces.append(trace.operations)
    assert traces[0] == traces[1]
    assert {device for _, tensors in traces[0] for _, device in tensors} == {META}
    names = {function.__name__.split(".")[0] for function, _ in traces[0]}
    assert {"grid_sampler_2d", "convolution_backward", "baddbmm", "lerp_"} <= names


def test_real_steps_run_the_same_operations_whatever_the_data(easy, tmp_path):
    job = make_job(easy, tmp_path, augment=AugmentParams(mosaic=0.5, mixup=0.5))
    step, traces = make_step(job, CPU), []
    for index in range(2):
        draw, rates = job.sampler.draw(index), SCHEDULE.rates(index)
        with Trace() as trace:
            step(draw, rates, 64)
        traces.append(trace.operations)
    assert traces[0] == traces[1]
    assert torch.ops.aten._local_scalar_dense.default not in {op for op, _ in traces[0]}


def test_a_step_that_is_not_finite_changes_nothing_and_is_counted(easy, tmp_path):
    job = make_job(easy, tmp_path)
    step = make_step(job, CPU)
    take(step, job, 0)
    before, draw = copy.deepcopy(step.state()), job.sampler.draw(1)
    step(draw._replace(colour=draw.colour * math.nan), SCHEDULE.rates(1), 64)
    torch.testing.assert_close(step.state(), before, rtol=0, atol=0)
    assert step.counters[COUNTERS.index("skipped")] == 1 and step.counters.isfinite().all()
    take(step, job, 2)
    assert not any(torch.equal(before[name], now) for name, now in step.state().items())


def test_the_ema_model_averages_each_tensor(easy, tmp_path):
    job, network = make_job(easy, tmp_path), Network(small_card(aux=True))
    step = Step(network, Pool.load(job.split("train"), 64, tmp_path, CPU), job.params, SCHEDULE)
    wanted = {k: v.clone() for k, v in network.state_dict().items() if v.is_floating_point()}
    for index in range(40, 43):
        take(step, job, index)
        wanted = {k: 0.8 * v + 0.2 * network.state_dict()[k] for k, v in wanted.items()}
    torch.testing.assert_close({k: step.ema.state_dict()[k] for k in wanted}, wanted)


def test_frozen_parts_keep_their_weights_and_statistics(easy, tmp_path):
    job = make_job(easy, tmp_path, freeze=("backbone", "neck.top_down.1"))
    step = make_step(job, CPU)
    before = copy.deepcopy(step.ema.state_dict())
    take(step, job, 0)
    for name, tensor in step.ema.state_dict().items():
        if tensor.is_floating_point():
            assert tensor.equal(before[name]) == name.startswith(job.params.freeze), name


def test_pretrained_tensors_move_more_slowly():
    def moves(factors):
        torch.manual_seed(0)
        network = Network(small_card())
        before, optimiser = copy.deepcopy(network), Optimiser(FlatModel(network), 0.05, factors)
        optimiser.gradient.normal_()
        optimiser.step(torch.tensor(0.1), apply=torch.tensor(True))
        return {name: p - before.get_parameter(name) for name, p in network.named_parameters()}

    factors = {"neck.spp.merge.conv.weight": 0.125, "neck.spp.merge.norm.bias": 0.5}
    wanted = {name: factors.get(name, 1) * move for name, move in moves({}).items()}
    torch.testing.assert_close(moves(factors), wanted)


def test_the_flat_optimiser_agrees_with_adam_and_a_plain_muon():
    torch.manual_seed(0)
    network = Network(small_card()).to(memory_format=torch.channels_last)
    plain = copy.deepcopy(network)
    kernels = {block.conv.weight: 0 for block in plain.modules() if isinstance(block, Conv)}
    others = [p for p in plain.parameters() if p not in kernels]
    adam = torch.optim.Adam(others, lr=0.01, betas=(0.9, 0.99), eps=1e-12)
    optimiser = Optimiser(FlatModel(network), weight_decay=0.05, factors={})
    for _ in range(3):
        for ours, theirs in zip(network.parameters(), plain.parameters(), strict=True):
            theirs.grad = ours.grad.copy_(torch.randn(ours.shape)).clone()
        optimiser.step(torch.tensor(0.01), apply=torch.tensor(True))
        adam.step()
        for kernel, momentum in kernels.items():
            kernels[kernel] = 0.9 * momentum + kernel.grad
            x = (kernel.grad + 0.9 * kernels[kernel]).flatten(1)
            x = x / x.norm()
            for _ in range(5):
                x = 3.4445 * x - 4.7750 * x @ x.T @ x + 2.0315 * x @ x.T @ x @ x.T @ x
            update = 0.2 * math.sqrt(max(x.shape)) * x.view(kernel.shape)
            kernel.data -= 0.01 * (update + 0.05 * kernel.data)
    torch.testing.assert_close(network.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shape", [(3, 8, 72), (2, 64, 16)])
def test_orthogonalised_matrices_have_singular_values_near_one(shape):
    values = torch.linalg.svdvals(orthogonalise(torch.randn(shape, generator=torch.manual_seed(0))))
    assert values.min() > 0.6 and values.max() < 1.25


@pytest.mark.parametrize("steps", [1, 2, 10, 5000])
def test_the_schedule_fits_any_length_of_run(steps):
    schedule = replace(SCHEDULE, steps=steps)
    lr, ema_weight, _ = torch.stack([schedule.rates(step) for step in range(steps)]).T
    assert lr.min() > 0 and lr.max() == pytest.approx(0.008) and lr.argmax() <= 0.05 * steps
    assert (1 - ema_weight).prod() < 1e-6 and (1 - schedule.norm_momentum) ** steps < 1e-6
