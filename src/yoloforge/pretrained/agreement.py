"""What a model's settings must have in common with the weights that it starts from."""

import json
from dataclasses import replace
from typing import Any

import torch

from yoloforge.config import SWITCHES, ModelParams, Params
from yoloforge.errors import ParamsError, listing
from yoloforge.models.card import Card
from yoloforge.models.cost import parts_of
from yoloforge.models.families import FAMILIES
from yoloforge.models.network import backbone_of, is_within, outline
from yoloforge.models.storage import Weights
from yoloforge.pretrained.transfer import transfer
from yoloforge.space import shapes

_SIZES = ("name", "depth", "width", "compound", "backbone")


def fixed_settings(source: Card) -> dict[str, Any]:
    """The `model.*` settings that follow from weights with this card."""
    is_timm_alone = source.backbone and not source.classes
    return {name: getattr(source, name) for name in (["backbone"] if is_timm_alone else _SIZES)}


def inherit(card: Card, source: Card | None) -> Card:
    """Fills in what the settings leave open with what the source's weights need."""
    if source is None:
        return card
    changes: dict[str, Any] = source.switches | card.switches
    if source.anchor_free and card.anchor_free:
        changes["class_tower"] = source.class_tower_width
    return replace(card, **changes, darknet_reorg=source.darknet_reorg)


def check_start(params: Params, source: Card | None) -> None:
    """All that can be checked before the dataset is read. `source` is the starting weights'."""
    model = params.model
    if source and model.weights:
        check_agreement(model, source)
        if params.search.trials and params.search.compound_steps:
            raise ParamsError(
                f"search.compound_steps: would change the layers that {model.weights} fixes; "
                "make it [], and search the resolution"
            )
        for shape in shapes(params) if params.search.trials else ():
            check_agreement(model.reshaped(shape), source, "search")
    classes = source.classes if source and source.classes else ("",)
    card = Card.of(model, classes, FAMILIES[model.name].anchors)
    check_frozen(inherit(card, source), params.train.freeze, source)


def check_agreement(model: ModelParams, source: Card, where: str = "model") -> None:
    def layers(card: Card) -> object:
        if source.classes:
            return card.name, card.backbone, card.blueprint
        with torch.device("meta"):
            return card.backbone or repr(backbone_of(card))

    if layers(inherit(Card.of(model, source.classes, source.anchors), source)) == layers(source):
        return
    chosen = [name for name in SWITCHES if getattr(model, name) is not None]
    needed = fixed_settings(source) | {n: getattr(source.blueprint, n, None) for n in chosen}
    lines = [
        f"{where}.{name}: is {json.dumps(getattr(model, name))}, but they need {json.dumps(value)}"
        for name, value in needed.items()
        if getattr(model, name) != value
    ]
    raise ParamsError(f"the weights in {model.weights} fix the architecture:{listing(lines)}")


def check_frozen(card: Card, parts: tuple[str, ...], source: Card | None) -> None:
    """Only what was trained can be frozen. Short of a whole detector, that is the backbone."""
    if not parts:
        return
    network = outline(card)
    names = {name for name, _ in network.named_parameters()}
    trained = frozenset(name for name in names if is_within(name, "backbone"))
    if source and source.classes:
        trained = transfer(Weights(source, outline(source).state_dict()), network).whole
    for part in parts:
        if not (within := {name for name in names if is_within(name, part)}):
            raise ParamsError(
                f"train.freeze: this model has no part {part!r}. Use backbone, neck, or any of "
                + ", ".join(parts_of(network))
            )
        if not within <= trained:
            raise ParamsError(
                f"train.freeze: some of {part} is new to this model or its classes, and would "
                "stay random; take it off the list"
            )
    if all(is_within(name, *parts) for name in names if is_within(name, "lead")):
        raise ParamsError("train.freeze: the lead head must have something left to train")
