"""The models, heads and assigners that a setting can name, and the input sizes that they take."""

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from yoloforge.config.schema import ArchConfig

ModelName = Literal[
    "yolov7-tiny",
    "yolov7",
    "yolov7-x",
    "yolov7-w6",
    "yolov7-e6",
    "yolov7-d6",
    "yolov7-e6e",
    "yolov2",
]
HeadName = Literal["yolov7", "yolov2", "anchor-free"]
AssignerName = Literal[
    "simota", "simota-shared", "static", "best-anchor", "task-aligned", "fcos", "atss"
]

ASSIGNERS_OF: dict[HeadName, tuple[AssignerName, ...]] = {
    "yolov7": ("simota", "simota-shared", "static", "best-anchor"),
    "yolov2": ("best-anchor",),  # its boxes cannot leave their cell, as the others need
    "anchor-free": ("task-aligned", "fcos", "atss"),
}
"""The assigners that each head can learn from. The first is its default."""

_FOUR_LEVELS = ("yolov7-w6", "yolov7-e6", "yolov7-d6", "yolov7-e6e")


def coarsest_stride(name: ModelName) -> int:
    """An input's sides are multiples of this."""
    return 64 if name in _FOUR_LEVELS else 32


def round_to_stride(side: float, name: ModelName) -> int:
    """The nearest resolution that the model takes."""
    stride = coarsest_stride(name)
    return min(max(64, round(side / stride) * stride), 4096)


def input_sides(model: "ArchConfig", multi_scale: float) -> range:
    """The sizes that a model is trained at: its resolution, give or take a share of it."""
    stride = coarsest_stride(model.name)
    reach = stride * int(multi_scale * model.resolution / stride + 1e-9)
    return range(max(64, model.resolution - reach), model.resolution + reach + 1, stride)
