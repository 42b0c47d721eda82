"""The weights that a model starts from: those of any file that we read, or a backbone of timm's."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from yoloforge import console
from yoloforge.config import ModelParams
from yoloforge.errors import ModelError, ParamsError, listing
from yoloforge.models.card import Card
from yoloforge.models.families import FAMILIES
from yoloforge.models.storage import Weights
from yoloforge.pretrained.darknet import read_darknet
from yoloforge.pretrained.official import read_official
from yoloforge.pretrained.unfolding import unfolded

_READERS = {
    ".safetensors": Weights.load,
    ".pt": read_official,
    ".pth": read_official,
    ".weights": read_darknet,
    ".23": read_darknet,  # the backbone is published as darknet19_448.conv.23
}
_SIZES = ("name", "depth", "width", "compound", "backbone")
_SWITCHES = ("e_elan", "implicit", "rep_conv")


def read_weights(path: Path) -> Weights:
    """In the form that trains."""
    if not path.is_file():
        raise ModelError(f"{path}: no such file")
    if path.suffix.lower() not in _READERS:
        raise ModelError(
            f"{path}: weights are a .safetensors file of yoloforge's, an official YOLOv7 .pt "
            "or a Darknet YOLOv2 .weights"
        )
    weights = unfolded(_READERS[path.suffix.lower()](path))
    if broken := [name for name, t in weights.tensors.items() if not t.isfinite().all()]:
        raise ModelError(f"{path}: {broken[0]} is not finite; it is damaged, or training diverged")
    return weights


def fixed_settings(card: Card) -> dict[str, Any]:
    """The `model.*` settings that follow from weights with this card."""
    return {name: getattr(card, name) for name in _SIZES}


def inherit(card: Card, source: Card) -> Card:
    """Fills in what the settings leave open with what the source's weights need."""
    switches: dict[str, Any] = source.switches | card.switches
    return replace(card, **switches, darknet_reorg=source.darknet_reorg)


def check_agreement(model: ModelParams, source: Card, where: str = "model") -> None:
    card = inherit(Card.of(model, source.classes, source.anchors), source)
    if (card.name, card.backbone, card.blueprint) == (
        source.name,
        source.backbone,
        source.blueprint,
    ):
        return
    needed = fixed_settings(source) | {
        name: getattr(source.blueprint, name, None)
        for name in _SWITCHES
        if getattr(model, name) is not None
    }
    lines = [
        f"{where}.{name}: is {json.dumps(getattr(model, name))}, but they need {json.dumps(value)}"
        for name, value in needed.items()
        if getattr(model, name) != value
    ]
    raise ParamsError(f"the weights in {model.weights} fix the architecture:{listing(lines)}")


def starting_weights(model: ModelParams) -> Weights:
    """Those of `model.weights`, or else those of `model.backbone`."""
    if model.weights:
        weights = read_weights(Path(model.weights))
        check_agreement(model, weights.card)
        return replace(weights, card=replace(weights.card, resolution=model.resolution))
    assert model.backbone
    return _download(model.backbone)


def _download(name: str) -> Weights:
    from yoloforge.models.timm_backbone import TimmBackbone  # which takes seconds to load

    console.say(f"Fetching {name} from Hugging Face, unless it is in this machine's cache.")
    try:
        backbone = TimmBackbone(name, download=True)
    except ParamsError:
        raise
    except Exception as error:  # the hub's and its HTTP client's have no narrower base in common
        raise ModelError(
            f"could not download the backbone {name} ({str(error).splitlines()[0]})\n"
            "Connect to huggingface.co, or train from scratch: set model.backbone to null in "
            "params.yaml"
        ) from None
    card = Card(backbone=name, classes=(), anchors=FAMILIES[Card.name].anchors)
    return Weights.of_backbone(card, backbone)
