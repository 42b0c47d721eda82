import json
import sys
import zlib

import numpy as np
import pytest
import torch
from support import run, shared, small_card, used_network
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from yoloforge.errors import ModelError
from yoloforge.models import card as card_module
from yoloforge.models.blocks import Foldable
from yoloforge.models.cost import cost_by_part, cost_of
from yoloforge.models.families import STRIDES
from yoloforge.models.head import Grid
from yoloforge.models.network import Network
from yoloforge.models.storage import load_network, save_network

NAMES = ["yolov7-tiny", "yolov7"]


@pytest.mark.parametrize(
    ("name", "training", "deploy", "gflops", "with_three_classes"),
    [
        ("yolov7-tiny", 6_228_762, 6_219_709, 13.70, 6_020_400),
        ("yolov7", 37_622_682, 36_905_341, 104.51, 37_207_344),
    ],
)
def test_published_sizes(name, training, deploy, gflops, with_three_classes):
    cost = cost_of(small_card(80, name, 640, width=1))
    assert (cost.parameters, cost.deploy_parameters) == (training, deploy)
    assert round(cost.gflops, 2) == gflops
    assert cost_of(small_card(3, name, 640, width=1)).parameters == with_three_classes


def test_parts_add_up_to_what_pytorch_counts():
    card = small_card(name="yolov7", aux=True)
    *parts, total = cost_by_part(card).values()
    with FlopCounterMode(display=False) as counter:
        Network(card).fused()(torch.zeros(1, 3, 64, 64))
    assert (
        total.gflops
        == counter.get_total_flops() / 1e9
        == pytest.approx(sum(p.gflops for p in parts))
    )
    assert total.parameters == sum(part.parameters for part in parts)


@pytest.mark.parametrize("name", NAMES)
def test_outputs_equal_the_official_networks(name):
    """Parameter counts cannot see a wrong join order or tap. Outputs can."""
    oracle = json.loads(shared("oracles/architectures.json").read_text())[name]

    def value(key, shape):
        u = np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, shape)
        if key.endswith("weight") and len(shape) == 4:
            return u * np.sqrt(oracle["gain"] / np.prod(shape[1:]))
        return 1 + 0.2 * u if key.endswith(("weight", "running_var")) or ".im." in key else 0.1 * u

    network = Network(small_card(2, name, width=1)).eval()
    ours = [(k, t) for k, t in network.state_dict().items() if "num_batches" not in k]
    ours.sort(key=lambda pair: (pair[0].endswith("scale"), pair[0].endswith("shift")))
    for (_, tensor), (key, shape) in zip(ours, oracle["tensors"].items(), strict=True):
        tensor.copy_(torch.tensor(value(key, shape)).view_as(tensor))
    images = torch.tensor(np.random.RandomState(0).uniform(0, 1, (1, 3, 64, 128))).float()
    expected = torch.cat([torch.tensor(level).flatten() for level in oracle["outputs"]])
    torch.testing.assert_close(network(images).lead.flatten(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_depth_and_width_change_the_network(name):
    def convolutions(**shape):
        modules = Network(small_card(name=name, **shape)).modules()
        return [m.out_channels for m in modules if isinstance(m, nn.Conv2d)]

    shallow, plain, deep = (convolutions(depth=depth) for depth in (0.5, 1, 1.5))
    assert len(shallow) < len(plain) < len(deep)
    wide = convolutions(width=0.5)
    assert len(wide) == len(plain) and max(wide) == 4 * max(plain)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("classes", [1, 2, 80])
def test_case_29_fusing_keeps_predictions(name, classes):
    network = used_network(small_card(classes, name, aux=True, depth=1.5, width=0.2))
    images = torch.rand(2, 3, 64, 96)
    fused = network.fused()
    torch.testing.assert_close(fused(images).lead, network(images).lead, rtol=1e-4, atol=1e-4)
    assert torch.equal(fused.fused()(images).lead, fused(images).lead)
    assert fused(images).aux is None and network(images).aux.shape == network(images).lead.shape
    assert not any(isinstance(m, Foldable | nn.BatchNorm2d) for m in fused.modules())


def test_decoding_follows_the_formula():
    anchors = small_card().anchors
    logits = torch.randn(3 * (8 * 12 + 4 * 6 + 2 * 3), 7, generator=torch.manual_seed(0))
    expected, rows = [], iter(logits.sigmoid().tolist())
    for stride, level in zip(STRIDES, anchors, strict=True):
        for anchor_w, anchor_h in level:
            for row, column in np.ndindex(64 // stride, 96 // stride):
                tx, ty, tw, th, *_ = next(rows)
                x, y = (2 * tx - 0.5 + column) * stride, (2 * ty - 0.5 + row) * stride
                w, h = 4 * tw**2 * anchor_w, 4 * th**2 * anchor_h
                expected.append([x - w / 2, y - h / 2, x + w / 2, y + h / 2])
    boxes = Grid(anchors, STRIDES, height=64, width=96).boxes(logits)
    torch.testing.assert_close(boxes, torch.tensor(expected), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("fused", [False, True])
def test_case_32_a_model_file_stands_alone(tmp_path, fused):
    network = used_network(small_card(3, aux=True))
    network = network.fused() if fused else network
    save_network(network, tmp_path / "model.safetensors")
    loaded, images = load_network(tmp_path / "model.safetensors"), torch.rand(1, 3, 64, 64)
    assert loaded.card == network.card
    assert torch.equal(loaded(images).lead, network(images).lead)

    script = (
        "import safetensors, sys\n"
        "print(safetensors.safe_open(sys.argv[1], 'np').metadata()['yoloforge'])"
    )
    card = json.loads(
        run(sys.executable, "-c", script, tmp_path / "model.safetensors", cwd="/").stdout
    )
    assert (card["format"], card["resolution"], len(card["classes"])) == (1, 64, 3)
    assert np.array_equal(card["anchors"], network.card.anchors)


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(card_module, "FORMAT", 2)
        save_network(Network(small_card()), tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match="upgrade yoloforge"):
        load_network(tmp_path / "model.safetensors")
