"""Images, whole or in part, with boxes over them, as pictures.html draws them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from yoloforge.data.shards import Split
from yoloforge.report.plots import picture_url
from yoloforge.structures.box_formats import Box

_MOST_SIDE_PX = 420
_LEAST_WINDOW_PX = 96


class Mark(NamedTuple):
    """A box to draw over a picture."""

    box: Box
    css_class: str
    """A class of report.html's style sheet."""
    title: str
    is_captioned: bool = False


def panel(
    split: Split, index: int, marks: Iterable[Mark], around: Box | None = None
) -> dict[str, Any]:
    """Return a picture of the whole image, or of as much as shows a box and its surroundings."""
    width, height = split.size(index)
    x, y, across, down = 0, 0, width, height
    if around:
        x1, y1, x2, y2 = around
        reach = max(1.5 * (x2 - x1), 2 * (y2 - y1), _LEAST_WINDOW_PX)
        across = round(min(width, reach * 4 / 3))
        down = round(min(height, reach))
        x = round(np.clip((x1 + x2 - across) / 2, 0, width - across))
        y = round(np.clip((y1 + y2 - down) / 2, 0, height - down))
    return {
        "file": split.images[index]["file_name"],
        "window": (x, y, across, down),
        "url": picture_url(split.image(index).crop((x, y, x + across, y + down)), _MOST_SIDE_PX),
        "marks": list(marks),
    }


def label_marks(split: Split, index: int) -> list[Mark]:
    """Return a mark for each of an image's labels."""
    return [Mark(label.box, "label", label.name) for label in split.labels[index]]
