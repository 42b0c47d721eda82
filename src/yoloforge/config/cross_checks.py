"""Settings that are each possible, but make no sense together."""

from collections.abc import Iterator
from dataclasses import replace

from yoloforge.config.catalogue import (
    ANCHOR_FREE_HEAD,
    PUBLISHED,
    coarsest_stride,
    head_of,
    input_sides,
    round_to_stride,
)
from yoloforge.config.schema import ArchConfig, Params
from yoloforge.config.search_space import shapes


def conflicts(params: Params) -> list[str]:
    """Return one line for each conflict, with the setting, the cause and the remedy."""
    return [
        *_size_conflicts(params),
        *_layer_conflicts(params),
        *_loss_conflicts(params),
        *_start_conflicts(params),
    ]


def size_faults(where: str, model: ArchConfig, *sides: int) -> list[str]:
    """Return one line for each of these input sizes, set at `where`, that the model cannot take."""
    stride = coarsest_stride(model.name)
    return [
        f"{where}: is {side}, but {model.name} takes multiples of {stride}, from 64 to 4096"
        for side in sides
        if side % stride or not 64 <= side <= 4096
    ]


def _size_conflicts(params: Params) -> Iterator[str]:
    model = params.model
    multi_scale = params.train.augment.multi_scale
    yield from size_faults("model.resolution", model, model.resolution)
    yield from size_faults("evaluate.resolutions", model, *params.evaluate.resolutions)
    searched = sorted({shape.resolution for shape in shapes(params) if params.search.trials})
    yield from size_faults("search.resolution", model, *searched)
    if params.pretrain.epochs:
        yield from size_faults("pretrain.resolution", model, params.pretrain.resolution)
    resolution = min(model.resolution, *searched, 4096)
    smallest = input_sides(replace(model, resolution=resolution), multi_scale)[0]
    smallest = round_to_stride(smallest * params.train.augment.first_size, model.name)
    has_one_image_per_pass = params.train.batch == params.train.workers * params.train.accumulate
    if smallest == coarsest_stride(model.name) and has_one_image_per_pass:
        yield (
            f"train.batch: at {smallest} px the coarsest level is one cell, so batch norm needs "
            "two images in each pass of a worker; raise the batch or the resolution"
        )
    if multi_scale and len(input_sides(model, multi_scale)) == 1:
        yield (
            f"train.augment.multi_scale: {multi_scale:g} of {model.resolution} px is less than one "
            f"step of {coarsest_stride(model.name)} px, so the size would never change; raise it"
        )


def _layer_conflicts(params: Params) -> Iterator[str]:
    model = params.model
    published = PUBLISHED[model.name]
    for setting, reason in published.unsupported.items():
        if getattr(model, setting) not in (getattr(ArchConfig, setting), False):
            yield f"model.{setting}: {model.name} {reason}"
    if model.backbone and not published.takes_timm_backbone:
        *others, last = (name for name, other in PUBLISHED.items() if other.takes_timm_backbone)
        yield (
            f"model.backbone: goes under the three-level neck of {', '.join(others)} or {last}; "
            f"set it to null for {model.name}"
        )


def _loss_conflicts(params: Params) -> Iterator[str]:
    head = head_of(params.model)
    loss = params.train.loss
    if loss.assigner and loss.assigner not in head.assigners:
        remedy = f"use null or one of {', '.join(head.assigners)}"
        if loss.assigner in ANCHOR_FREE_HEAD.assigners:
            remedy = f"set model.anchor_free: true, or {remedy}"
        yield (
            f"train.loss.assigner: the {head.name} head cannot learn from {loss.assigner}; {remedy}"
        )
    for name, off in (("per_level", "false"), ("label_smoothing", "0")):
        if getattr(loss, name) and name not in head.loss_options:
            yield f"train.loss.{name}: is no part of the {head.name} head's loss; set it to {off}"
    if loss.objectness and not head.has_objectness:
        yield f"train.loss.objectness: the {head.name} head has no objectness; set it to null"
    if params.anchors.method and not head.has_anchors:
        yield f"anchors.method: the {head.name} head has no anchors; set it to null"


def _start_conflicts(params: Params) -> Iterator[str]:
    model = params.model
    pretrain = params.pretrain
    if model.weights and pretrain.epochs:
        yield (
            "pretrain.epochs: would change the backbone under the neck that model.weights brings; "
            "set it to 0, or model.weights to null"
        )
    if params.train.freeze and not (model.brings_weights or pretrain.epochs):
        yield (
            "train.freeze: would keep layers at their random start; "
            "set model.weights, model.backbone or pretrain.epochs, or make it []"
        )
