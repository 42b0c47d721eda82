"""The family interface, shown by a family that exists only here."""

import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from support import CPU, run
from torch import nn

from yoloforge.config.catalogue import PUBLISHED, HeadKind, PublishedModel
from yoloforge.config.cross_checks import conflicts
from yoloforge.config.schema import AnchorParams, LossParams, ModelParams, Params, TrainParams
from yoloforge.errors import ParamsError
from yoloforge.models.anchors import anchors_for, choose_anchors
from yoloforge.models.convert.transfer import transfer
from yoloforge.models.cost import cost_of
from yoloforge.models.decoders import CLASSES, OBJECTNESS_COLUMN, BoxDecoder
from yoloforge.models.families.base import ArchDef, BaseBackbone, BaseNeck, Family
from yoloforge.models.families.registry import FAMILIES, family_of
from yoloforge.models.heads import output_layer
from yoloforge.models.layers import scale_width
from yoloforge.models.losses.base import Gains
from yoloforge.models.losses.yolov7 import Yolov7Loss
from yoloforge.models.network import InferenceModel, build_meta_model, build_network
from yoloforge.models.parameter_groups import ParameterGroups
from yoloforge.models.slots import point_anchors
from yoloforge.models.spec import ModelSpec
from yoloforge.models.weights import Weights, load_network, save_network
from yoloforge.project.choices.recipes import published
from yoloforge.structures.boxes import from_centre
from yoloforge.training.loader.batch_loader import DeviceImageBuffer
from yoloforge.training.loader.cached_dataset import Labels
from yoloforge.training.loader.sampler import Sampler
from yoloforge.training.optim.schedule import Schedule
from yoloforge.training.step import Step


@dataclass(frozen=True, kw_only=True)
class ToyArch(ArchDef):
    channels: int

    @property
    def lead_widths(self):
        return [self.channels] * 2

    def scaled(self, model):
        return replace(self, channels=scale_width(self.channels, model.width))


class ToyBackbone(BaseBackbone):
    """Depthwise separable convolutions, which give the maps at strides 8 and 16."""

    def __init__(self, arch):
        super().__init__()
        conv = arch.convs.conv
        width = arch.channels
        self.stem = nn.Sequential(conv(3, width, 3, 2), nn.MaxPool2d(2))
        self.stages = nn.ModuleList(
            nn.Sequential(conv(width, width, 3, 2, groups=width), conv(width, width, 1))
            for _ in range(2)
        )
        self.widths = [width] * 2

    def forward(self, images):
        fine = self.stages[0](self.stem(images))
        return [fine, self.stages[1](fine)]


class ToyNeck(BaseNeck):
    def __init__(self, widths):
        super().__init__()
        self.lead_widths = self.aux_widths = widths

    def forward(self, maps):
        return maps, maps


class ToyHead(nn.Module):
    """A head with one slot for each cell, and no anchors."""

    def __init__(self, widths, classes):
        super().__init__()
        self.outputs = nn.ModuleList(
            output_layer(width, torch.zeros(5 + classes), implicit=False) for width in widths
        )

    def forward(self, maps):
        levels = (output(x) for output, x in zip(self.outputs, maps, strict=True))
        return torch.cat([level.flatten(2).mT for level in levels], 1)


class ToyDecoder(BoxDecoder):
    def boxes(self, logits, slots=None):
        cell_xy, stride, _ = self.priors(slots)
        return from_centre((cell_xy + logits[..., :2]) * stride, logits[..., 2:4].exp() * stride)

    def scores(self, logits):
        return logits[..., OBJECTNESS_COLUMN].sigmoid() * logits[..., CLASSES].sigmoid()


TOY_ARCHITECTURES = {"toy": ToyArch(activation="silu", norm_eps=1e-3, channels=32)}


class Toy(Family):
    architectures = TOY_ARCHITECTURES

    def backbone(self, spec):
        return ToyBackbone(self.arch(spec))

    def neck(self, spec, widths):
        return ToyNeck(widths)

    def head(self, spec, widths, *, implicit):
        return ToyHead(widths, len(spec.classes))

    def decoder(self, spec, height, width):
        return ToyDecoder(point_anchors(spec.strides), spec.strides, height, width)

    def loss(self, spec, params, decoder):
        gains = Gains.of(params, box=5, objectness=1, classes=1)
        return Yolov7Loss(decoder, "simota", gains, per_level=False, smoothing=0)


TOY = PublishedModel(
    family="toy",
    head=HeadKind(name="toy", assigners=("simota",), has_anchors=False),
    strides=(8, 16),
    resolution=64,
    unsupported={"e_elan": "has no ELAN to extend; set it to null"},
)
MODEL = ModelParams(name="toy", width=0.5, resolution=64, aux=True)
SCHEDULE = Schedule(steps=20, lr=0.01)
IMAGES = torch.rand(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def toy(monkeypatch):
    """The spec of a toy model, whose family is registered for the test."""
    monkeypatch.setitem(PUBLISHED, "toy", TOY)
    monkeypatch.setitem(FAMILIES, "toy", Toy())
    return ModelSpec.of(MODEL, ("cat", "dog"), anchors=())


def train(network, steps, **settings):
    """Train on one batch of noise again and again, and return each step's loss."""
    params = TrainParams(batch=2, workers=1, **settings)
    buffer = DeviceImageBuffer(Labels.random([3, 2], 2, 64), 64, 2, CPU)
    buffer.pixels.random_(256, generator=torch.Generator().manual_seed(0))
    step = Step(network, buffer, params, SCHEDULE)
    draw = Sampler.of(params, network.spec, 2, 0).draw(0)
    losses = []
    for index in range(steps):
        step(draw, SCHEDULE.rates(index), 64)
        losses.append(step.counters[:3].sum().item())
        step.counters.zero_()
    return losses


@pytest.mark.parametrize("anchor_free", [False, True])
def test_a_new_family_trains_fuses_saves_and_decodes(toy, tmp_path, anchor_free):
    network = build_network(replace(toy, anchor_free=anchor_free))
    losses = train(network, 10, loss=LossParams(assigner="fcos" if anchor_free else "simota"))
    assert 0 < losses[-1] < 0.9 * losses[0]

    save_network(network.fused(), tmp_path / "model.safetensors")
    fused = load_network(tmp_path / "model.safetensors")
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fused.modules())
    boxes, scores = InferenceModel(fused, (96, 64))(IMAGES)
    assert boxes.shape == (2, 8 * 12 + 4 * 6, 4)
    assert scores.shape == (2, 8 * 12 + 4 * 6, 2)
    expected = InferenceModel(network, (96, 64))(IMAGES)
    torch.testing.assert_close((boxes, scores), expected, rtol=1e-3, atol=1e-3)


def test_a_new_family_is_checked_priced_and_started_from_like_any_other(toy):
    params = Params(model=MODEL, anchors=AnchorParams(generations=0))
    assert conflicts(params) == []
    assert conflicts(replace(params, model=replace(MODEL, e_elan=True))) == [
        "model.e_elan: toy has no ELAN to extend; set it to null"
    ]
    with pytest.raises(ParamsError, match="no published recipe for toy"):
        published(MODEL, batch=8)

    document = choose_anchors(np.array([[30.0, 20]]), params, None)
    assert ModelSpec.of(MODEL, toy.classes, anchors_for(document, 64, None)) == toy
    assert 0 < cost_of(toy).gflops < cost_of(replace(toy, width=1)).gflops

    weights = Weights(toy, build_network(toy).state_dict())
    loaded = transfer(weights, build_network(replace(toy, classes=("dog", "eel", "owl"))))
    assert loaded.summary.endswith("Classes kept (1): dog. Classes new (2): eel, owl.")


def test_depthwise_kernels_decay_but_are_not_orthogonalised(toy):
    network = build_meta_model(toy)
    groups = network.parameter_groups()
    depthwise, pointwise = (block.conv.weight for block in network.backbone.stages[0])
    assert depthwise in set(groups.decayed) - set(groups.orthogonalised)
    assert pointwise in set(groups.orthogonalised)


def test_the_step_uses_the_familys_parameter_groups(toy, monkeypatch):
    def stem_after_a_step(weight_decay):
        network = build_network(toy)
        train(network, 1, weight_decay=weight_decay)
        return network.backbone.stem[0].conv.weight

    assert not stem_after_a_step(0).equal(stem_after_a_step(0.5))

    def only_the_head(self, model):
        return ParameterGroups([model.lead.widen[0].conv.weight], decayed=[])

    monkeypatch.setattr(Toy, "parameter_groups", only_the_head)
    assert stem_after_a_step(0).equal(stem_after_a_step(0.5))


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_row_of_the_catalogue_agrees_with_its_family(name):
    row = PUBLISHED[name]
    spec = ModelSpec(name=name, classes=("",), anchors=row.anchors)
    assert len(family_of(spec).arch(spec).lead_widths) == len(row.strides)
    assert len(row.anchors) == (len(row.strides) if row.head.has_anchors else 0)


def test_the_catalogue_and_the_spec_need_no_pytorch():
    script = (
        "import sys, yoloforge.config.loading, yoloforge.models.anchors_file, "
        "yoloforge.models.slots, yoloforge.models.spec; print('torch' in sys.modules)"
    )
    assert run(sys.executable, "-c", script).stdout == "False\n"
