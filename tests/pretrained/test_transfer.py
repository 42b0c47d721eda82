from dataclasses import replace

import pytest
import torch
from support import HEADS, small_card, used_network

from yoloforge.config import ModelParams
from yoloforge.errors import ParamsError
from yoloforge.models.network import Decoded, Network
from yoloforge.models.storage import Weights, save_network
from yoloforge.pretrained.reading import check_agreement, inherit, read_weights
from yoloforge.pretrained.transfer import transfer
from yoloforge.training.starting import Start, check_frozen, first_network

IMAGES = torch.rand(8, 3, 64, 64, generator=torch.manual_seed(0))


def weights_of(network):
    return Weights(network.card, network.state_dict())


@pytest.mark.parametrize("head", HEADS)
def test_classes_are_matched_by_name(head):
    card = small_card(**HEADS[head])
    source = used_network(replace(card, classes=("cat", "hot dog", "owl")))
    target = Network(replace(card, classes=("Owl", "fish", "hot_dog", "eel"), aux=True)).eval()
    loaded = transfer(weights_of(source), target)
    theirs, ours = source(IMAGES).lead, target(IMAGES).lead
    torch.testing.assert_close(ours[..., :-4], theirs[..., :-3])
    torch.testing.assert_close(ours[..., [-4, -2]], theirs[..., [-1, -2]])
    assert not torch.allclose(ours[..., -3], theirs[..., -3], atol=0.01)
    assert "afresh: aux.head, aux.widen." in loaded.summary
    assert "kept (2): Owl, hot_dog. Classes new (2): fish, eel." in loaded.summary
    assert "lead.widen.0.conv.weight" in loaded.whole
    assert not [name for name in loaded.whole if "outputs" in name and "bias" in name]


def test_another_kind_of_head_starts_afresh_on_the_same_body():
    source, target = used_network(small_card()), Network(small_card(anchor_free=True))
    assert transfer(weights_of(source), target).summary.endswith("afresh: lead.head.")
    torch.testing.assert_close(target.neck.state_dict(), source.neck.state_dict())


@pytest.mark.parametrize("changes", [{"name": "yolov7", "depth": 0.5}, {"anchor_free": True}])
def test_an_exported_model_trains_on_from_where_it_was(tmp_path, changes):
    """In training mode, where batch norm that was merely put back would ruin the outputs."""
    exported, path = (
        used_network(small_card(aux=True, **changes)).fused(),
        tmp_path / "w.safetensors",
    )
    save_network(exported, path)
    read_weights(path).save(path)
    card = inherit(small_card(aux=True, **changes), Start.at(path).card)
    network, _ = first_network(card, 0, Start.at(path), IMAGES)
    outputs = Decoded(network).train()(IMAGES)
    torch.testing.assert_close(outputs, Decoded(exported)(IMAGES), rtol=1e-3, atol=1e-3)


def test_the_weights_fix_the_architecture():
    source = small_card(width=0.25, activation="silu", implicit=False)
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


def test_only_real_parts_can_be_frozen():
    check_frozen(small_card(), ("backbone.stages.1", "neck", "lead.widen"))
    with pytest.raises(ParamsError, match=r"no part 'backbone\.stage'.* backbone\.stages\.0"):
        check_frozen(small_card(), ("backbone.stage",))
    with pytest.raises(ParamsError, match="something left to train"):
        check_frozen(small_card(), ("lead",))
