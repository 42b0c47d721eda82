import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import run, small_spec, used_network
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from yoloforge.errors import ModelError, ParamsError
from yoloforge.models import spec as spec_module
from yoloforge.models.cost import cost_by_part, cost_of
from yoloforge.models.families.registry import arch_of
from yoloforge.models.families.yolov2 import DarknetReorg
from yoloforge.models.families.yolov7 import Yolov7Decoder
from yoloforge.models.layers import Fusable, RepConv
from yoloforge.models.network import Network, build_meta_model
from yoloforge.models.weights import load_network, save_network
from yoloforge.utils.files import digest

NAMES = ["yolov7-tiny", "yolov7", "yolov7-e6e", "yolov2"]
STRIDES = (8, 16, 32)
MOBILENET = "mobilenetv4_conv_small.e2400_r224_in1k"


@pytest.mark.parametrize(
    ("name", "training", "deploy", "gflops", "with_three_classes"),
    [
        ("yolov7-tiny", 6_228_762, 6_219_709, 13.70, 6_020_400),
        ("yolov7", 37_622_682, 36_905_341, 104.51, 37_207_344),
        ("yolov7-x", 71_347_394, 71_311_741, 189.67, 70_828_568),
        ("yolov7-w6", 82_312_436, 70_394_300, 359.72, 80_979_104),
        ("yolov7-e6", 111_898_292, 97_202_940, 514.43, 110_417_120),
        ("yolov7-d6", 154_709_364, 133_757_052, 701.74, 152_932_512),
        ("yolov7-e6e", 166_408_884, 151_687_420, 842.18, 164_927_712),
    ],
)
def test_each_yolov7_has_its_published_sizes(name, training, deploy, gflops, with_three_classes):
    has_four_levels = name.endswith(("6", "6e"))
    spec = small_spec(80, name, 1280 if has_four_levels else 640, width=1, aux=has_four_levels)
    cost = cost_of(spec)
    three = build_meta_model(replace(spec, classes=("",) * 3))
    assert (cost.parameters, cost.deploy_parameters) == (training, deploy)
    assert round(cost.gflops, 2) == gflops
    assert sum(p.numel() for p in three.parameters()) == with_three_classes


def test_yolov2_has_its_published_sizes():
    *parts, (_, voc) = cost_by_part(small_spec(20, "yolov2", 416, width=1)).items()
    assert (voc.parameters, voc.deploy_parameters) == (50_655_389, 50_645_053)
    assert round(voc.gflops, 2) == 29.36
    assert sum(cost.parameters for name, cost in parts if "backbone" in name) == 19_817_376
    assert cost_of(small_spec(80, "yolov2", 416, width=1)).parameters == 50_962_889


@pytest.mark.parametrize(
    ("scaling", "deploy", "published_gflops"),
    [
        ({"compound": 0.67, "width": 1}, 47_045_245, 125.5),
        ({"compound": 0.67, "width": 1.25}, 73_356_765, 195.5),
        ({"compound": 0.67, "width": 1, "depth": 2}, 69_285_757, 187.6),
        ({"width": 1}, 71_311_741, 189.9),
    ],
)
def test_the_papers_scaled_variants_have_their_published_sizes(scaling, deploy, published_gflops):
    """The paper's GFLOPs lie a little above a count of convolutions, as for the seven models."""
    cost = cost_of(small_spec(80, "yolov7-x", 640, **scaling))
    assert cost.deploy_parameters == deploy
    assert 0.997 * published_gflops < cost.gflops < published_gflops


def test_e_elan_makes_e6_into_e6e():
    assert arch_of(small_spec(name="yolov7-e6", e_elan=True)) == arch_of(
        small_spec(name="yolov7-e6e")
    )


@pytest.mark.parametrize("partial_aux", [True, False])
def test_partial_aux_trains_only_the_second_group(partial_aux):
    network = Network(small_spec(e_elan=True, aux=True, partial_aux=partial_aux))
    network(torch.rand(2, 3, 64, 64)).aux.sum().backward()
    finest = network.neck.top_down[-1].elan
    assert finest.second.merge.conv.weight.grad is not None
    assert (finest.first.merge.conv.weight.grad is None) == partial_aux


def test_rep_conv_has_an_identity_only_where_no_join_bypasses_it():
    def identities(**changes):
        modules = build_meta_model(small_spec(name="yolov7", width=1, **changes)).named_modules()
        return {name: m.identity is not None for name, m in modules if isinstance(m, RepConv)}

    assert identities() == {f"lead.widen.{level}": False for level in range(3)}
    assert identities(rep_conv="nowhere") == {}
    everywhere = identities(rep_conv="everywhere")
    assert sum("chain" in name for name in everywhere) == 8 * 4
    with_identity = [name for name, has_one in everywhere.items() if has_one]
    assert with_identity == ["backbone.stem.2", "neck.spp.before.0", "neck.spp.after.1"]


def test_darknets_reorg_moves_values_as_darknet_does():
    flat = DarknetReorg()(torch.arange(64.0).view(1, 4, 4, 4)).flatten()
    assert flat[:8].tolist() == [0, 2, 4, 6, 16, 18, 20, 22]
    assert flat[16::16].tolist() == [1, 8, 9]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet18.a1_in1", "did you mean resnet18.a1_in1k"),
        ("inception_v3", "exactly strides 8, 16 and 32"),
        ("mambaout_femto", "exactly strides 8, 16 and 32"),
        ("hf-hub:someone/model", "no pretrained model"),
        ("vit_tiny_patch16_224", "choose a convolutional model"),
    ],
)
def test_a_backbone_that_cannot_serve_is_refused(name, message):
    with pytest.raises(ParamsError, match=message):
        build_meta_model(small_spec(backbone=name))


@pytest.mark.parametrize("changes", [{"name": "yolov7"}, {"backbone": MOBILENET}])
def test_parts_add_up_to_what_pytorch_counts(changes):
    spec = small_spec(aux=True, **changes)
    *parts, total = cost_by_part(spec).values()
    with FlopCounterMode(display=False) as counter:
        Network(spec).fused()(torch.zeros(1, 3, 64, 64))
    assert (
        total.gflops
        == counter.get_total_flops() / 1e9
        == pytest.approx(sum(p.gflops for p in parts))
    )
    assert total.parameters == sum(part.parameters for part in parts)


@pytest.mark.parametrize(
    "changes",
    [{"name": "yolov2", "darknet_reorg": True}, {"anchor_free": True}, {"backbone": MOBILENET}],
    ids=str,
)
def test_a_network_costs_what_its_spec_does(changes):
    spec = small_spec(aux=True, **changes)
    assert cost_by_part(Network(spec)) == cost_by_part(spec)


@pytest.mark.parametrize("name", NAMES)
def test_depth_and_width_change_the_network(name):
    def convolutions(**shape):
        modules = build_meta_model(small_spec(name=name, **shape)).modules()
        return [m.out_channels for m in modules if isinstance(m, nn.Conv2d)]

    shallow, plain, deep = (convolutions(depth=depth) for depth in (0.5, 1, 1.5))
    assert len(shallow) < len(plain) < len(deep)
    wide = convolutions(width=0.5)
    assert len(wide) == len(plain) and max(wide) == 4 * max(plain)


@pytest.mark.parametrize(
    ("classes", "changes"),
    [
        *((classes, {"name": name}) for name in NAMES[:2] for classes in (1, 2, 80)),
        (2, {"name": "yolov7-e6e", "depth": 0.3}),
        (2, {"name": "yolov7", "rep_conv": "everywhere", "depth": 0.5}),
        (2, {"name": "yolov2", "rep_conv": "everywhere", "implicit": True, "depth": 0.5}),
        (2, {"anchor_free": True}),
    ],
)
def test_fusing_keeps_predictions(classes, changes):
    network = used_network(
        small_spec(classes, **{"aux": True, "depth": 1.5, "width": 0.2} | changes)
    )
    images = torch.rand(2, 3, 64, 128)
    fused = network.fused()
    torch.testing.assert_close(fused(images).lead, network(images).lead, rtol=1e-4, atol=1e-4)
    assert torch.equal(fused.fused()(images).lead, fused(images).lead)
    assert fused(images).aux is None
    assert network(images).aux.shape == network(images).lead.shape
    assert not any(isinstance(m, Fusable | nn.BatchNorm2d) for m in fused.modules())


def test_decoding_follows_the_formula():
    anchors = small_spec().anchors
    logits = torch.randn(3 * (8 * 12 + 4 * 6 + 2 * 3), 7, generator=torch.manual_seed(0))
    expected = []
    rows = iter(logits.sigmoid().tolist())
    for stride, level in zip(STRIDES, anchors, strict=True):
        for anchor_w, anchor_h in level:
            for row, column in np.ndindex(64 // stride, 96 // stride):
                tx, ty, tw, th, *_ = next(rows)
                x, y = (2 * tx - 0.5 + column) * stride, (2 * ty - 0.5 + row) * stride
                w, h = 4 * tw**2 * anchor_w, 4 * th**2 * anchor_h
                expected.append([x - w / 2, y - h / 2, x + w / 2, y + h / 2])
    boxes = Yolov7Decoder(anchors, STRIDES, height=64, width=96).boxes(logits)
    torch.testing.assert_close(boxes, torch.tensor(expected), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("fused", [False, True])
def test_a_model_file_stands_alone(tmp_path, fused):
    network = used_network(small_spec(3, aux=True))
    network = network.fused() if fused else network
    save_network(network, tmp_path / "model.safetensors")
    loaded = load_network(tmp_path / "model.safetensors")
    images = torch.rand(1, 3, 64, 64)
    assert loaded.spec == network.spec
    assert torch.equal(loaded(images).lead, network(images).lead)

    script = (
        "import safetensors, sys\n"
        "print(safetensors.safe_open(sys.argv[1], 'np').metadata()['yoloforge'])"
    )
    spec = json.loads(
        run(sys.executable, "-c", script, tmp_path / "model.safetensors", cwd="/").stdout
    )
    assert (spec["format"], spec["resolution"], len(spec["classes"])) == (4, 64, 3)
    assert np.array_equal(spec["anchors"], network.spec.anchors)


def test_loading_a_model_leaves_the_random_generator_alone(tmp_path):
    save_network(Network(small_spec()), tmp_path / "model.safetensors")
    before = torch.get_rng_state()
    load_network(tmp_path / "model.safetensors")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("version", "remedy"), [(5, "upgrade yoloforge"), (3, "train or import the model again")]
)
def test_a_file_of_another_format_is_refused(tmp_path, monkeypatch, version, remedy):
    with monkeypatch.context() as patch:
        patch.setattr(spec_module, "FORMAT", version)
        save_network(Network(small_spec()), tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=f"model format {version} .*; {remedy}"):
        load_network(tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "layout"), [("yolov7-tiny", "9932139e42607a97"), ("yolov7", "928e77f2b91cd008")]
)
def test_tensors_keep_their_released_names_and_shapes(name, layout):
    tensors = build_meta_model(small_spec(name=name, aux=True, width=0.2)).state_dict()
    assert digest({key: tensor.shape for key, tensor in tensors.items()}) == layout
