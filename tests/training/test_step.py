import copy
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from support import CPU, HEADS, PAIRINGS, make_job, small_spec
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from yoloforge.config.schema import AugmentParams, LossParams, SpeedParams, TrainParams
from yoloforge.models.layers import Conv
from yoloforge.models.network import Network
from yoloforge.training.loader.batch_loader import BatchLoader, DeviceImageBuffer
from yoloforge.training.loader.cached_dataset import Labels
from yoloforge.training.optim.optimisers import FlatModel, Muon, Sgd, orthogonalise
from yoloforge.training.optim.schedule import Schedule
from yoloforge.training.step import COUNTERS, Step

META = torch.device("meta")
SCHEDULE = Schedule(steps=100, lr=0.008)


def make_step(job, device, network=None):
    """Return a step whose buffer holds the images of step 0, which serve for any step."""
    split = job.cached_dataset("train")
    loader = BatchLoader(split, job.sampler, 0, CPU)
    next(loader.draws(0))
    buffer = DeviceImageBuffer(split.labels, split.side, job.params.batch, device)
    buffer.pixels.copy_(loader.buffer.pixels)
    return Step(network or Network(job.spec), buffer, job.params, SCHEDULE)


def take(step, job, index, device=CPU):
    step(job.sampler.draw(index).to(device), SCHEDULE.rates(index).to(device), 64)


class Trace(TorchDispatchMode):
    """A record of each operation, its plain arguments, and its tensors' shapes and devices."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        leaves = tree_leaves((args, kwargs, result))
        tensors = [(leaf.shape, leaf.device) for leaf in leaves if isinstance(leaf, torch.Tensor)]
        numbers = [leaf for leaf in leaves if isinstance(leaf, int | float)]
        self.operations.append((function, tensors, numbers))
        return result


@pytest.mark.parametrize(("head", "assigner"), PAIRINGS)
def test_the_whole_step_has_no_host_sync_or_changing_shape(easy, tmp_path, head, assigner):
    """A meta tensor has no values, so `.item()`, `if`, `nonzero` or indexing by a mask raises."""
    loss = LossParams(assigner=assigner, per_level=assigner != "simota", label_smoothing=0.1)
    spec = small_spec(aux=True, depth=0.5, **HEADS[head])
    augment = AugmentParams(mosaic=0.5, mixup=0.5)
    job = make_job(easy, tmp_path, spec=spec, loss=loss, augment=augment)
    step = make_step(job, META)
    traces = []
    take(step, job, 0, META)  # The first step builds the loss for this size.
    for index in range(2):
        draw = job.sampler.draw(index).to(META)
        rates = SCHEDULE.rates(index).to(META)
        with Trace() as trace:
            step(draw, rates, 64)
        traces.append(trace.operations)
    assert traces[0] == traces[1]
    assert {device for _, tensors, _ in traces[0] for _, device in tensors} == {META}
    names = {function.__name__.split(".")[0] for function, *_ in traces[0]}
    assert {"index_select", "convolution_backward", "baddbmm", "lerp_"} <= names


def test_real_steps_run_the_same_operations_whatever_the_data(easy, tmp_path):
    job = make_job(easy, tmp_path, augment=AugmentParams(mosaic=0.5, mixup=0.5))
    step = make_step(job, CPU)
    traces = []
    take(step, job, 0)
    for index in range(2):
        draw = job.sampler.draw(index)
        rates = SCHEDULE.rates(index)
        with Trace() as trace:
            step(draw, rates, 64)
        traces.append(trace.operations)
    assert traces[0] == traces[1]
    assert torch.ops.aten._local_scalar_dense.default not in {op for op, *_ in traces[0]}


@pytest.mark.parametrize("optimiser", ["muon", "sgd"])
def test_a_step_that_is_not_finite_changes_nothing_and_is_counted(easy, tmp_path, optimiser):
    job = make_job(easy, tmp_path, optimiser=optimiser)
    step = make_step(job, CPU)
    take(step, job, 0)
    before = copy.deepcopy(step.state())
    draw = job.sampler.draw(1)
    del before["counters"], before["undone_in_a_row"]
    step(draw._replace(colour=draw.colour * math.nan), SCHEDULE.rates(1), 64)
    torch.testing.assert_close(
        {name: step.state()[name] for name in before}, before, rtol=0, atol=0
    )
    assert step.counters[COUNTERS.index("skipped")] == 1
    assert step.counters.isfinite().all()
    take(step, job, 2)
    assert not any(torch.equal(old, step.state()[name]) for name, old in before.items())


def test_the_ema_model_averages_each_tensor(easy, tmp_path):
    job = make_job(easy, tmp_path)
    network = Network(small_spec(aux=True))
    step = make_step(job, CPU, network)
    expected = {k: v.clone() for k, v in network.state_dict().items() if v.is_floating_point()}
    for index in range(40, 43):
        take(step, job, index)
        expected = {k: 0.8 * v + 0.2 * network.state_dict()[k] for k, v in expected.items()}
    torch.testing.assert_close({k: step.ema.state_dict()[k] for k in expected}, expected)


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
        network = Network(small_spec())
        before = copy.deepcopy(network)
        optimiser = Muon(FlatModel(network), TrainParams(), factors)
        optimiser.gradient.normal_()
        optimiser.step(torch.tensor(0.1), apply=torch.tensor(True))
        return {name: p - before.get_parameter(name) for name, p in network.named_parameters()}

    factors = {"neck.spp.merge.conv.weight": 0.125, "neck.spp.merge.norm.bias": 0.5}
    expected = {name: factors.get(name, 1) * move for name, move in moves({}).items()}
    torch.testing.assert_close(moves(factors), expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"backbone": "mobilenetv4_conv_small_050", "classes": 3},
        {"backbone": "resnet10t", "classes": 1, "anchor_free": True},
        {"classes": 2},
        {"classes": 80, "name": "yolov7"},
        {"classes": 7, "name": "yolov2"},
    ],
    ids=str,
)
def test_every_view_into_a_flat_vector_starts_on_a_16_byte_boundary(changes):
    network = Network(small_spec(aux=True, depth=0.5, **changes))
    buffer = DeviceImageBuffer(Labels.random([1], 1, 64), 64, 3, CPU)
    step = Step(network, buffer, TrainParams(), SCHEDULE)
    views = {
        **{f"ema {name}": tensor for name, tensor in step.ema.state_dict().items()},
        **{f"gradient {name}": weight.grad for name, weight in network.named_parameters()},
        **{f"batch {number}": batch for number, batch in enumerate(buffer.batches)},
        **network.state_dict(),
    }
    assert [name for name, view in views.items() if view.data_ptr() % 16] == []


@pytest.mark.parametrize("kind", [Muon, Sgd])
def test_weight_decay_reaches_every_kernel_before_the_output_layers(kind):
    network = Network(small_spec(backbone="mobilenetv4_conv_small_050", aux=True))
    before = copy.deepcopy(network)
    optimiser = kind(FlatModel(network), TrainParams(weight_decay=0.5, momentum=0), {})
    optimiser.step(torch.tensor(0.2), apply=torch.tensor(True))  # The gradient is 0.
    for name, old in before.named_parameters():
        is_decayed = old.dim() == 4 and ".outputs." not in name
        torch.testing.assert_close(network.get_parameter(name), old * (0.9 if is_decayed else 1))


def test_the_flat_optimiser_agrees_with_adam_and_a_plain_muon():
    torch.manual_seed(0)
    network = Network(small_spec()).to(memory_format=torch.channels_last)
    plain = copy.deepcopy(network)
    kernels = {block.conv.weight: 0 for block in plain.modules() if isinstance(block, Conv)}
    others = [p for p in plain.parameters() if p not in kernels]
    adam = torch.optim.Adam(others, lr=0.01, betas=(0.9, 0.99), eps=1e-12)
    optimiser = Muon(FlatModel(network), TrainParams(weight_decay=0.05, momentum=0.9), {})
    for _ in range(3):
        for flat, reference in zip(network.parameters(), plain.parameters(), strict=True):
            flat.grad.copy_(torch.randn(flat.shape))
            reference.grad = flat.grad.clone()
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


def test_sgd_agrees_with_pytorchs():
    torch.manual_seed(0)
    network = Network(small_spec())
    plain = copy.deepcopy(network)
    kernels = {block.conv.weight for block in plain.modules() if isinstance(block, Conv)}
    groups = [{"params": p, "weight_decay": 0.3 * (p in kernels)} for p in plain.parameters()]
    sgd = torch.optim.SGD(groups, lr=0.01, momentum=0.937, nesterov=True)
    optimiser = Sgd(FlatModel(network), TrainParams(weight_decay=0.3, momentum=0.937), {})
    for _ in range(3):
        for flat, reference in zip(network.parameters(), plain.parameters(), strict=True):
            flat.grad.copy_(torch.randn(flat.shape))
            reference.grad = flat.grad.clone()
        optimiser.step(torch.tensor(0.01), apply=torch.tensor(True))
        sgd.step()
    torch.testing.assert_close(network.state_dict(), plain.state_dict())


def test_orthogonalising_is_near_the_exact_thing_and_safe_at_any_rank():
    torch.manual_seed(0)
    for stacks in (
        [torch.randn(3, 8, 72), torch.randn(2, 64, 8)],
        [1e-7 * torch.randn(1, 64, 576)],
    ):
        for given, found in zip(stacks, orthogonalise(stacks), strict=True):
            u, _, vh = torch.linalg.svd(given, full_matrices=False)
            assert torch.linalg.matrix_norm(found - u @ vh, 2).max() < 0.35
    thin = torch.randn(2, 256, 1) @ torch.randn(2, 1, 2304) * torch.tensor([0.0, 1])[:, None, None]
    values = torch.linalg.svdvals(orthogonalise([thin])[0])
    assert 0.6 < values[1, 0] < 1.25
    assert values[0].max() == 0
    assert values[1, 1] < 0.01


class Tf32(TorchDispatchMode):
    """A mode that cuts the factors of every matrix product to ten bits, as TF32 does."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.__name__.split(".")[0] in ("mm", "bmm", "baddbmm"):
            cut = (
                (x.contiguous().view(torch.int32) & -(2**13)).view(torch.float32) for x in args[-2:]
            )
            args = *args[:-2], *cut
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("falling", [0, 1, 2, 3])
def test_orthogonalising_is_right_in_tf32(falling):
    """Real gradients have singular values that fall as a power of their rank."""
    torch.manual_seed(falling)
    u, _, vh = torch.linalg.svd(torch.randn(4, 64, 576), full_matrices=False)
    gradients = u * torch.arange(1.0, 65) ** -falling @ vh
    with Tf32():
        (rounded,) = orthogonalise([gradients])
    (exact,) = orthogonalise([gradients.double()])
    assert torch.linalg.matrix_norm(rounded - exact, 2).max() < 0.08


def test_bfloat16_keeps_the_loss_and_all_state_in_float32(easy, tmp_path, monkeypatch):
    """A processor without bfloat16 emulates it."""
    monkeypatch.setattr("yoloforge.training.step.has_bfloat16", lambda _: True)
    losses = []
    for mixed in (False, True):
        torch.manual_seed(0)
        job = make_job(easy, tmp_path, speed=SpeedParams(mixed_precision=mixed))
        step = make_step(job, CPU)
        take(step, job, 0)
        losses.append(step.counters[:3])
        assert {tensor.dtype for tensor in step.state().values()} == {torch.float32}
    assert not torch.equal(*losses)
    torch.testing.assert_close(*losses, rtol=0.05, atol=0)


def test_the_step_compiles_with_no_break_and_gives_the_same(easy, tmp_path, monkeypatch):
    """The step is traced, but not turned into machine code, which would take minutes."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    limit = torch.compiler.config.recompile_limit
    states = []
    for compiled in (False, True):
        torch.manual_seed(0)
        spec = small_spec(depth=0.1)
        speed = SpeedParams(compile=compiled)
        job = make_job(easy, tmp_path, spec=spec, speed=speed, augment=AugmentParams(mixup=0.5))
        step = make_step(job, CPU)
        take(step, job, 0)
        states.append(step.state())
    torch.testing.assert_close(*states)
    assert torch.compiler.config.recompile_limit == limit


def test_the_published_schedules_follow_their_releases():
    v7 = Schedule(steps=150_000, lr=0.01, name="yolov7", final_lr_factor=0.1, epochs=300)
    lr, ema_weight, _ = torch.stack([v7.rates(s) for s in (749, 1999, 75_000, 149_999)]).T
    assert lr.tolist() == pytest.approx([0.005, 0.01, 0.0055, 0.001], rel=1e-3)
    assert ema_weight[[1, 3]].tolist() == pytest.approx([1 / math.e, 1e-4], rel=1e-3)
    v2 = Schedule(steps=16_000, lr=0.001, name="yolov2", final_lr_factor=0.01, epochs=160)
    lr = [v2.rates(step)[0].item() for step in (499, 5999, 6000, 9000)]
    assert lr == pytest.approx([0.001 / 16, 0.001, 1e-4, 1e-5])


@pytest.mark.parametrize("steps", [1, 2, 10, 5000])
def test_the_schedule_fits_any_length_of_run(steps):
    schedule = replace(SCHEDULE, steps=steps)
    lr, ema_weight, _ = torch.stack([schedule.rates(step) for step in range(steps)]).T
    assert lr.min() > 0
    assert lr.max() == pytest.approx(0.008)
    assert lr.argmax() <= 0.05 * steps
    assert (1 - ema_weight).prod() < 1e-6
    assert (1 - schedule.norm_momentum) ** steps < 1e-6
