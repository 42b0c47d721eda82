"""Images, whole or in part, with boxes over them, as pictures.html draws them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from yoloforge.data.shards import Split
from yoloforge.report.plots import picture_url
from yoloforge.structures.box_formats import Box

_SIDE, _LEAST_WINDOW_PX = 420, 96


class Mark(NamedTuple):
    box: Box
    look: str
    """A class of report.html's style."""
    title: str
    is_captioned: bool = False


def panel(
    split: Split, index: int, marks: Iterable[Mark], around: Box | None = None
) -> dict[str, Any]:
    """The whole image, or as much of it as shows a box and its surroundings."""
    width, height = across, down = split.size(index)
    x = y = 0
    if around:
        x1, y1, x2, y2 = around
        reach = max(1.5 * (x2 - x1), 2 * (y2 - y1), _LEAST_WINDOW_PX)
        across, down = round(min(width, reach * 4 / 3)), round(min(height, reach))
        x = round(np.clip((x1 + x2 - across) / 2, 0, width - across))
        y = round(np.clip((y1 + y2 - down) / 2, 0, height - down))
    return {
        "file": split.images[index]["file_name"],
        "window": (x, y, across, down),
        "url": picture_url(split.image(index).crop((x, y, x + across, y + down)), _SIDE),
        "marks": list(marks),
    }


def label_marks(split: Split, index: int) -> list[Mark]:
    return [Mark(label.box, "label", label.name) for label in split.labels[index]]
