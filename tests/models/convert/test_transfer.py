from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from support import HEADS, small_spec, used_network

from yoloforge.config.schema import ModelParams, Params, SearchParams
from yoloforge.errors import ParamsError
from yoloforge.models.convert.compatibility import (
    check_agreement,
    check_frozen,
    check_start,
    inherit,
)
from yoloforge.models.convert.loading import read_weights
from yoloforge.models.convert.transfer import transfer
from yoloforge.models.network import InferenceModel, Network
from yoloforge.models.weights import Weights, save_network
from yoloforge.training.init_weights import StartingWeights, initial_network

IMAGES = torch.rand(8, 3, 64, 64, generator=torch.manual_seed(0))


def weights_of(network):
    return Weights(network.spec, network.state_dict())


@pytest.mark.parametrize("head", HEADS)
def test_classes_are_matched_by_name(head):
    spec = small_spec(**HEADS[head])
    source = used_network(replace(spec, classes=("cat", "hot dog", "owl")))
    target = Network(replace(spec, classes=("Owl", "fish", "hot_dog", "eel"), aux=True)).eval()
    loaded = transfer(weights_of(source), target)
    before = source(IMAGES).lead
    after = target(IMAGES).lead
    torch.testing.assert_close(after[..., :-4], before[..., :-3])
    torch.testing.assert_close(after[..., [-4, -2]], before[..., [-1, -2]])
    assert not torch.allclose(after[..., -3], before[..., -3], atol=0.01)
    assert "afresh: aux.head, aux.widen." in loaded.summary
    assert "kept (2): Owl, hot_dog. Classes new (2): fish, eel." in loaded.summary
    assert "lead.widen.0.conv.weight" in loaded.whole
    assert not [name for name in loaded.whole if "outputs" in name and "bias" in name]


def test_another_kind_of_head_starts_afresh_on_the_same_body():
    source = used_network(small_spec())
    target = Network(small_spec(anchor_free=True))
    assert transfer(weights_of(source), target).summary.endswith("afresh: lead.head.")
    torch.testing.assert_close(target.neck.state_dict(), source.neck.state_dict())


@pytest.mark.parametrize("changes", [{"name": "yolov7", "depth": 0.5}, {"anchor_free": True}])
def test_an_exported_model_trains_on_from_where_it_was(tmp_path, changes):
    """It is compared in training mode, where a blank batch norm would ruin the outputs."""
    exported = used_network(small_spec(aux=True, **changes)).fused()
    path = tmp_path / "w.safetensors"
    save_network(exported, path)
    read_weights(path).save(path)
    spec = inherit(small_spec(aux=True, **changes), StartingWeights.at(path).spec)
    network, _ = initial_network(spec, 0, StartingWeights.at(path), IMAGES)
    outputs = InferenceModel(network).train()(IMAGES)
    torch.testing.assert_close(outputs, InferenceModel(exported)(IMAGES), rtol=1e-3, atol=1e-3)


def test_the_weights_fix_the_architecture():
    source = small_spec(width=0.25, activation="silu", implicit=False)
    model = ModelParams(weights="w.pt", width=0.25, depth=0.9, aux=True, resolution=320)
    check_agreement(model, source)
    for changes, message in (
        ({"width": 0.5}, r"model\.width: is 0\.5, but they need 0\.25"),
        ({"depth": 2}, r"model\.depth: is 2, but they need 1"),
        ({"name": "yolov7"}, 'they need "yolov7-tiny"'),
        ({"backbone": "resnet18"}, r'model\.backbone: is "resnet18", but they need null'),
        ({"implicit": True}, r"model\.implicit: is true, but they need false"),
    ):
        with pytest.raises(ParamsError, match=message):
            check_agreement(replace(model, **changes), source)


def test_a_search_cannot_leave_the_weights_width():
    search = SearchParams(trials=2, width=(0.125, 0.5))
    model = ModelParams(weights="w", width=0.125)
    with pytest.raises(ParamsError, match=r"search\.width: is 0\.5, but they need 0\.125"):
        check_start(Params(model=model, search=search), small_spec())


def test_a_backbone_alone_fixes_only_itself():
    darknet = small_spec(name="yolov2").of_backbone()
    model = ModelParams(weights="w", name="yolov2", width=0.125, implicit=True, rep_conv="heads")
    check_agreement(model, darknet)
    with pytest.raises(ParamsError, match=r"model\.width"):
        check_agreement(replace(model, width=0.5), darknet)
    timm = small_spec(backbone="resnet18").of_backbone()
    check_agreement(ModelParams(weights="w", name="yolov7", backbone="resnet18", width=0.5), timm)


def test_an_anchor_free_head_keeps_its_classes_however_many_it_had():
    source = used_network(small_spec(40, anchor_free=True))
    target = Network(inherit(small_spec(2, anchor_free=True), source.spec)).eval()
    assert "afresh" not in transfer(weights_of(source), target).summary
    torch.testing.assert_close(target(IMAGES).lead, source(IMAGES).lead[..., :66])


@pytest.mark.parametrize(
    ("part", "source", "message"),
    [
        ("backbone.stages.1", None, None),
        ("lead.head", small_spec(3), None),
        ("backbone.stage", None, r"no part 'backbone\.stage'.* backbone\.stages\.0"),
        ("neck", small_spec().of_backbone(), "would stay random"),
        ("lead.head", small_spec(1), "would stay random"),
        ("lead", small_spec(), "something left to train"),
    ],
)
def test_only_trained_parts_can_be_frozen(part, source, message):
    with pytest.raises(ParamsError, match=message) if message else nullcontext():
        check_frozen(small_spec(), (part,), source)
