"""What a model's settings must have in common with the weights that it starts from."""

import json
from dataclasses import replace
from typing import Any

import torch

from yoloforge.config.catalogue import PUBLISHED
from yoloforge.config.schema import ALL_NORMS, SWITCHES, ModelParams, Params
from yoloforge.config.search_space import shapes
from yoloforge.errors import ParamsError, listing
from yoloforge.models.convert.transfer import transfer
from yoloforge.models.cost import parts_of
from yoloforge.models.families.registry import arch_of
from yoloforge.models.network import backbone_of, build_meta_model, class_tower_width, is_within
from yoloforge.models.spec import ModelSpec
from yoloforge.models.weights import Weights

_SIZES = ("name", "depth", "width", "compound", "backbone")


def fixed_settings(source: ModelSpec) -> dict[str, Any]:
    """Return the `model.*` settings that weights with this spec dictate."""
    is_timm_alone = source.backbone and not source.classes
    return {name: getattr(source, name) for name in (["backbone"] if is_timm_alone else _SIZES)}


def inherit(spec: ModelSpec, source: ModelSpec | None) -> ModelSpec:
    """Fill in what the settings leave open with what the source's weights need."""
    if source is None:
        return spec
    changes: dict[str, Any] = source.switches | spec.switches
    if source.anchor_free and spec.anchor_free:
        changes["class_tower"] = class_tower_width(source)
    return replace(spec, **changes, darknet_reorg=source.darknet_reorg)


def check_start(params: Params, source: ModelSpec | None) -> None:
    """Raise if the settings do not suit the starting weights, whose spec is `source`.

    This is all that can be checked before the dataset is read.
    """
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
    spec = ModelSpec.of(model, classes, PUBLISHED[model.name].anchors)
    check_frozen(inherit(spec, source), params.train.freeze, source)


def check_agreement(model: ModelParams, source: ModelSpec, where: str = "model") -> None:
    """Raise if the settings build other layers than those of the weights with spec `source`."""

    def layers(spec: ModelSpec) -> object:
        if source.classes:
            return spec.name, spec.backbone, arch_of(spec)
        with torch.device("meta"):
            return spec.backbone or repr(backbone_of(spec))

    spec = inherit(ModelSpec.of(model, source.classes, source.anchors), source)
    if layers(spec) == layers(source):
        return
    chosen = [name for name in SWITCHES if getattr(model, name) is not None]
    needed = fixed_settings(source) | {
        name: getattr(arch_of(source), name, None) for name in chosen
    }
    lines = [
        f"{where}.{name}: is {json.dumps(getattr(model, name))}, but they need {json.dumps(value)}"
        for name, value in needed.items()
        if getattr(model, name) != value
    ]
    raise ParamsError(f"the weights in {model.weights} fix the architecture:{listing(lines)}")


def check_frozen(spec: ModelSpec, parts: tuple[str, ...], source: ModelSpec | None) -> None:
    """Raise if a part to freeze is unknown or untrained, or if the lead head is all frozen.

    Unless the start is a whole detector, only the backbone counts as trained.
    """
    parts = tuple(part for part in parts if part != ALL_NORMS)
    if not parts:
        return
    network = build_meta_model(spec)
    names = {name for name, _ in network.named_parameters()}
    trained = frozenset(name for name in names if is_within(name, "backbone"))
    if source and source.classes:
        trained = transfer(Weights(source, build_meta_model(source).state_dict()), network).whole
    for part in parts:
        within = {name for name in names if is_within(name, part)}
        if not within:
            raise ParamsError(
                f"train.freeze: this model has no part {part!r}. Use any of "
                + ", ".join(["backbone", "neck", ALL_NORMS, *parts_of(network)])
            )
        if not within <= trained:
            raise ParamsError(
                f"train.freeze: some of {part} is new to this model or its classes, and would "
                "stay random; take it off the list"
            )
    if all(is_within(name, *parts) for name in names if is_within(name, "lead")):
        raise ParamsError("train.freeze: the lead head must have something left to train")
