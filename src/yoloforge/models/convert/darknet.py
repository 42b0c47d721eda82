"""Darknet's .weights files for YOLOv2, or for its backbone.

Such a file is a header and a row of floats. It has no shapes, class names or anchors: the number
of floats gives the number of classes, and for 20 and 80 the rest is taken to be as published.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from yoloforge.config.catalogue import PUBLISHED, Anchors, from_cells, head_of
from yoloforge.errors import ModelError
from yoloforge.models.convert.class_names import COCO, VOC
from yoloforge.models.layers import Conv
from yoloforge.models.network import build_meta_model, build_network
from yoloforge.models.spec import ModelSpec
from yoloforge.models.weights import Weights

ASSUMPTION = "A .weights file has no class names or anchors, so a published model's stand in."

_NAMES = {len(names): names for names in (VOC, COCO)}
_COCO_ANCHORS = from_cells(
    0.57273, 0.677385, 1.87446, 2.06253, 3.33843, 5.47434, 7.88282, 3.52778, 9.77052, 9.16828
)

_YOLOV2 = PUBLISHED["yolov2"]
_SPEC = ModelSpec(
    name="yolov2",
    resolution=_YOLOV2.resolution,
    classes=("",),
    anchors=_YOLOV2.anchors,
    darknet_reorg=True,
)


def read_darknet(path: Path) -> Weights:
    """Read a YOLOv2, or its backbone, from a .weights file."""
    values = _floats(path)
    one_class = build_meta_model(_SPEC)
    if len(values) == _count(one_class.backbone):
        backbone = build_network(_SPEC).backbone
        _fill(backbone, values)
        return Weights.of_backbone(_SPEC.of_backbone(), backbone)

    for_each_class = _count(one_class.lead.head) // (5 + 1)
    further_classes, left_over = divmod(len(values) - _count(one_class), for_each_class)
    if left_over or further_classes < 0:
        raise ModelError(
            f"{path}: has {len(values):,} values, but YOLOv2 has {_count(one_class):,} and "
            f"{for_each_class:,} for each further class, and its backbone "
            f"{_count(one_class.backbone):,}. It is another Darknet model, or was cut short"
        )
    count = 1 + further_classes
    classes = _NAMES.get(count, tuple(map(str, range(count))))
    anchors = _COCO_ANCHORS if count == 80 else _YOLOV2.anchors
    network = build_network(replace(_SPEC, classes=classes, anchors=anchors))
    _fill(network, values)
    return Weights(network.spec, network.state_dict())


def _floats(path: Path) -> Tensor:
    """Return the file's values, without its header of 16 or 20 bytes."""
    content = path.read_bytes()
    major, minor = (int.from_bytes(content[at : at + 4], "little") for at in (0, 4))
    has_long_counter = 10 * major + minor >= 2 and max(major, minor) < 1000
    body = content[20 if has_long_counter else 16 :]
    return torch.tensor(np.frombuffer(body, "<f4", count=len(body) // 4))


def _in_file_order(module: nn.Module) -> Iterator[Tensor]:
    """Yield the module's tensors in the order in which Darknet writes them."""
    if isinstance(module, Conv):
        state = module.state_dict()
        yield from (state[f"norm.{n}"] for n in ("bias", "weight", "running_mean", "running_var"))
        yield state["conv.weight"]
    elif isinstance(module, nn.Conv2d):
        yield from (module.state_dict()[name] for name in ("bias", "weight"))
    else:
        for child in module.children():
            yield from _in_file_order(child)


def _count(module: nn.Module) -> int:
    return sum(tensor.numel() for tensor in _in_file_order(module))


def _fill(module: nn.Module, values: Tensor) -> None:
    tensors = list(_in_file_order(module))
    for tensor, piece in zip(tensors, values.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(piece.view_as(tensor))


def takes_cfg_anchors(spec: ModelSpec) -> bool:
    """Return whether the model has the head whose anchors a Darknet .cfg file lists."""
    return head_of(spec) == _YOLOV2.head


def read_cfg_anchors(cfg: Path) -> Anchors:
    """Read the `anchors` line of the .cfg file that a model was trained with."""
    lines = re.findall(r"(?mi)^\s*anchors\s*=([^#;\n]*)", cfg.read_text("utf-8-sig", "replace"))
    cells = [float(number) for number in re.findall(r"\d*\.?\d+", " ".join(lines))]
    if len(cells) != 10 or not all(cells):
        raise ModelError(f"{cfg}: YOLOv2 needs one `anchors =` line, of five widths and heights")
    return from_cells(*cells)
