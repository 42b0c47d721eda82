"""The published models and their heads: every fact about them that is needed without PyTorch.

A model's layers are in its family's module, under `yoloforge.models.families`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from yoloforge.config.schema import ArchConfig

Anchors = tuple[tuple[tuple[float, float], ...], ...]
"""The width and height of each anchor on each level, finest level first."""

HeadName = str
AssignerName = Literal[
    "simota",
    "simota-shared",
    "static",
    "best-anchor",
    "simota-points",
    "task-aligned",
    "fcos",
    "atss",
]


@dataclass(frozen=True, kw_only=True)
class HeadKind:
    """A kind of detection head, and the settings that it can train with."""

    name: HeadName
    assigners: tuple[AssignerName, ...]
    """The assigners that it can learn from. The first is its default."""
    has_anchors: bool = True
    has_objectness: bool = True
    loss_options: tuple[str, ...] = ()
    """Which of `train.loss.per_level` and `label_smoothing` its loss implements."""


@dataclass(frozen=True, kw_only=True)
class PublishedModel:
    """One value of `model.name`, as that model was published."""

    family: str
    """The key of its family in `yoloforge.models.families.registry.FAMILIES`."""
    head: HeadKind
    strides: tuple[int, ...]
    """The stride of each detection level, finest first."""
    resolution: int
    anchors: Anchors = ()
    """The stock anchors, in pixels of an input of that resolution."""
    aux: bool = False
    """Whether it was trained with auxiliary heads."""
    takes_timm_backbone: bool = False
    """Whether its neck can read a timm model's maps, which have strides 8, 16 and 32."""
    unsupported: Mapping[str, str] = field(default_factory=dict)
    """The `model.*` settings that it cannot take, each with the reason and the remedy."""


def from_cells(*cells: float) -> Anchors:
    """Return YOLOv2's anchors, given Darknet's list of widths and heights in cells."""
    pixels = [round(32 * side, 4) for side in cells]
    return (tuple(zip(pixels[::2], pixels[1::2], strict=True)),)


def rescaled(anchors: Anchors, made_for: int, resolution: int) -> Anchors:
    """Scale anchors from an input of side `made_for` to one of side `resolution`."""
    scale = resolution / made_for
    return tuple(
        tuple((round(w * scale, 3), round(h * scale, 3)) for w, h in level) for level in anchors
    )


ANCHOR_FREE_HEAD = HeadKind(
    name="anchor-free",
    assigners=("task-aligned", "fcos", "atss"),
    has_anchors=False,
    has_objectness=False,
)
"""The head that `model.anchor_free` puts in place of any model's own."""

_YOLOV7 = PublishedModel(
    family="yolov7",
    head=HeadKind(
        name="yolov7",
        assigners=("simota", "simota-shared", "static", "best-anchor"),
        loss_options=("per_level", "label_smoothing"),
    ),
    strides=(8, 16, 32),
    resolution=640,
    anchors=(
        ((12, 16), (19, 36), (40, 28)),
        ((36, 75), (76, 55), (72, 146)),
        ((142, 110), (192, 243), (459, 401)),
    ),
    takes_timm_backbone=True,
)
_YOLOV7_TINY = replace(
    _YOLOV7,
    anchors=(
        ((10, 13), (16, 30), (33, 23)),
        ((30, 61), (62, 45), (59, 119)),
        ((116, 90), (156, 198), (373, 326)),
    ),
)
_YOLOV7_P6 = replace(
    _YOLOV7,
    strides=(8, 16, 32, 64),
    resolution=1280,
    anchors=(
        ((19, 27), (44, 40), (38, 94)),
        ((96, 68), (86, 152), (180, 137)),
        ((140, 301), (303, 264), (238, 542)),
        ((436, 615), (739, 380), (925, 792)),
    ),
    aux=True,
    takes_timm_backbone=False,
)
_YOLOV2 = PublishedModel(
    family="yolov2",
    # Its box centres cannot leave their cell, which every other assigner needs.
    head=HeadKind(name="yolov2", assigners=("best-anchor",)),
    strides=(32,),
    resolution=416,
    anchors=from_cells(
        1.3221, 1.73145, 3.19275, 4.00944, 5.05587, 8.09892, 9.47112, 4.84053, 11.2364, 10.0071
    ),
    unsupported={
        "compound": "has no concatenating block to scale; use model.depth",
        "e_elan": "has no ELAN to extend; set it to null",
    },
)
_YOLOX = PublishedModel(
    family="yolox",
    head=HeadKind(name="yolox", assigners=("simota-points",), has_anchors=False),
    strides=(8, 16, 32),
    resolution=640,
    unsupported={
        "compound": "has no concatenating block to scale; use model.depth",
        "e_elan": "has no ELAN to extend; set it to null",
        "implicit": "has no implicit knowledge; set it to null",
    },
)

PUBLISHED = {
    "yolov7-tiny": _YOLOV7_TINY,
    "yolov7": _YOLOV7,
    "yolov7-x": _YOLOV7,
    "yolov7-w6": _YOLOV7_P6,
    "yolov7-e6": _YOLOV7_P6,
    "yolov7-d6": _YOLOV7_P6,
    "yolov7-e6e": _YOLOV7_P6,
    "yolov2": _YOLOV2,
    "yolox-nano": replace(_YOLOX, resolution=416),
    "yolox-tiny": replace(_YOLOX, resolution=416),
    "yolox-s": _YOLOX,
    "yolox-m": _YOLOX,
}

if TYPE_CHECKING:
    ModelName = str
else:  # The settings' checker and the command line offer the choices of a `Literal`.
    ModelName = Literal[*PUBLISHED]

ASSIGNERS_OF = {
    head.name: head.assigners
    for head in (*(model.head for model in PUBLISHED.values()), ANCHOR_FREE_HEAD)
}
"""The assigners that each head can learn from, by the head's name."""


def head_of(model: "ArchConfig") -> HeadKind:
    """Return the kind of head that these settings build."""
    return ANCHOR_FREE_HEAD if model.anchor_free else PUBLISHED[model.name].head


def coarsest_stride(name: ModelName) -> int:
    """Return the model's largest stride, of which an input's sides must be multiples."""
    return PUBLISHED[name].strides[-1]


def round_to_stride(side: float, name: ModelName) -> int:
    """Return the resolution nearest to `side` that the model takes."""
    stride = coarsest_stride(name)
    return min(max(64, round(side / stride) * stride), 4096)


def input_sides(model: "ArchConfig", multi_scale: float) -> range:
    """Return the input sizes of multi-scale training: the resolution, give or take that share."""
    stride = coarsest_stride(model.name)
    reach = stride * int(multi_scale * model.resolution / stride + 1e-9)
    return range(max(64, model.resolution - reach), model.resolution + reach + 1, stride)
