"""Settings that are each possible, but make no sense together."""

from collections.abc import Iterator
from dataclasses import replace

from yoloforge.config.catalogue import ASSIGNERS_OF, coarsest_stride, input_sides, round_to_stride
from yoloforge.config.schema import ArchConfig, Params
from yoloforge.config.search_space import shapes


def conflicts(params: Params) -> list[str]:
    """One line for each, with the setting, the cause and the remedy."""
    return [*_of_sizes(params), *_of_layers(params), *_of_loss(params), *_of_start(params)]


def size_faults(where: str, model: ArchConfig, *sides: int) -> list[str]:
    stride = coarsest_stride(model.name)
    return [
        f"{where}: is {side}, but {model.name} takes multiples of {stride}, from 64 to 4096"
        for side in sides
        if side % stride or not 64 <= side <= 4096
    ]


def _of_sizes(params: Params) -> Iterator[str]:
    model, multi_scale = params.model, params.train.augment.multi_scale
    yield from size_faults("model.resolution", model, model.resolution)
    yield from size_faults("evaluate.resolutions", model, *params.evaluate.resolutions)
    searched = sorted({shape.resolution for shape in shapes(params) if params.search.trials})
    yield from size_faults("search.resolution", model, *searched)
    if params.pretrain.epochs:
        yield from size_faults("pretrain.resolution", model, params.pretrain.resolution)
    least = input_sides(
        replace(model, resolution=min(model.resolution, *searched, 4096)), multi_scale
    )[0]
    least = round_to_stride(least * params.train.augment.first_size, model.name)
    is_alone = params.train.batch == params.train.workers * params.train.accumulate
    if least == coarsest_stride(model.name) and is_alone:
        yield (
            f"train.batch: at {least} px the coarsest level is one cell, so batch norm needs "
            "two images in each pass of a worker; raise the batch or the resolution"
        )
    if multi_scale and len(input_sides(model, multi_scale)) == 1:
        yield (
            f"train.augment.multi_scale: {multi_scale:g} of {model.resolution} px is less than one "
            f"step of {coarsest_stride(model.name)} px, so the size would never change; raise it"
        )


def _of_layers(params: Params) -> Iterator[str]:
    model = params.model
    if model.name == "yolov2" and model.compound != 1:
        yield "model.compound: yolov2 has no concatenating block to scale; use model.depth"
    if model.name == "yolov2" and model.e_elan:
        yield "model.e_elan: yolov2 has no ELAN to extend; set it to null"
    if model.backbone and (model.name == "yolov2" or coarsest_stride(model.name) > 32):
        yield (
            "model.backbone: goes under the three-level neck of yolov7-tiny, yolov7 or yolov7-x; "
            f"set it to null for {model.name}"
        )


def _of_loss(params: Params) -> Iterator[str]:
    head, loss = params.model.head, params.train.loss
    if loss.assigner and loss.assigner not in ASSIGNERS_OF[head]:
        needs_points = loss.assigner in ASSIGNERS_OF["anchor-free"]
        yield (
            f"train.loss.assigner: the {head} head cannot learn from {loss.assigner}; "
            f"{'set model.anchor_free: true, or ' * needs_points}"
            f"use null or one of {', '.join(ASSIGNERS_OF[head])}"
        )
    for name, off in (("per_level", "false"), ("label_smoothing", "0")):
        if head != "yolov7" and getattr(loss, name):
            yield f"train.loss.{name}: is no part of the {head} head's loss; set it to {off}"
    if head == "anchor-free" and loss.objectness:
        yield "train.loss.objectness: the anchor-free head has no objectness; set it to null"
    if head == "anchor-free" and params.anchors.method:
        yield "anchors.method: the anchor-free head has no anchors; set it to null"


def _of_start(params: Params) -> Iterator[str]:
    model, pretrain = params.model, params.pretrain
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
