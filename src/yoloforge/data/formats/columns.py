"""Recognises the columns of a table of boxes by their names."""

import re
from dataclasses import dataclass
from typing import Literal, Self

from yoloforge.data.formats.parsing import CROWD_FLAGS

BoxLayout = Literal["corners", "corner and size", "centre and size", "point and size"]

_LEFT = "xmin|minx|x1|x0|left|xtl|bboxx"
_TOP = "ymin|miny|y1|y0|top|ytl|bboxy"
_SIZE = "bboxw|bboxwidth|boxw|boxwidth|w|width", "bboxh|bboxheight|boxh|boxheight|h|height"
_CENTRE = "xcenter|xcentre|centerx|centrex|cx|xc", "ycenter|ycentre|centery|centrey|cy|yc"
_LAYOUTS: tuple[tuple[BoxLayout, tuple[str, ...]], ...] = (
    ("corners", ("x0", "y0", "x1", "y1")),
    ("corners", (_LEFT, _TOP, "xmax|maxx|x2|right|xbr", "ymax|maxy|y2|bottom|ybr")),
    ("corner and size", (_LEFT, _TOP, *_SIZE)),
    ("centre and size", (*_CENTRE, *_SIZE)),
    ("point and size", ("x", "y", *_SIZE)),
)
_IMAGE = (
    "filepath|imagepath|imgpath|filename|imagefilename|imagefile|imagename|imgname|file|image|img|"
    "path|imageid|imgid|imageurl|url|frame"
)
_IMAGE_SIZE = "imagewidth|imgwidth|imagew|imgw|width", "imageheight|imgheight|imageh|imgh|height"
_CLASS = (  # in falling order of certainty
    "(class|label|category)name",
    "class(es)?|labels?|category|species",
    "(class|label|category)id|cls",
    "name|tag|object|(?!file|image|shape|annotation|mime).*(class|label|category|type)",
)


@dataclass(frozen=True)
class Columns:
    """The position in a row of each value that is read, and how the box is written."""

    layout: BoxLayout
    box: tuple[int, ...]
    image: int
    name: int | None
    image_size: tuple[int, ...]
    crowd: int | None
    split: int | None

    @classmethod
    def of(cls, header: list[str]) -> Self:
        """Return the columns that a header names. Raise `ValueError` where it leaves doubt."""
        names = _plain(header)
        layout, box = box_columns(header) or ("corners", ())
        if twice := [names[column] for column in box if names.count(names[column]) > 1]:
            raise ValueError(f"has two columns named {twice[0]}; remove one")
        if "x3" in names or any("%" in header[column] for column in box):
            raise ValueError("has polygons or percentages; give boxes, in pixels or in fractions")
        free = {column: name for column, name in enumerate(names) if name and column not in box}

        def take(choices: str) -> int | None:
            found = [c for choice in choices.split("|") for c in free if free[c] == choice]
            if found:
                del free[found[0]]
            return next(iter(found), None)

        image = take(_IMAGE)
        if image is None:
            raise ValueError("has no column that names the images; call it `filename`")
        size = tuple(column for column in map(take, _IMAGE_SIZE) if column is not None)
        crowd = take("|".join(CROWD_FLAGS))
        split = take("split|subset|set")
        return cls(layout, box, image, _class_column(free, header), size, crowd, split)


def box_columns(header: list[str]) -> tuple[BoxLayout, tuple[int, ...]] | None:
    """Return how a header writes its boxes and their four columns, or None if it has none."""
    names = _plain(header)
    for layout, wanted in _LAYOUTS:
        found = [[names.index(n) for n in choices.split("|") if n in names] for choices in wanted]
        if all(found):
            return layout, tuple(columns[0] for columns in found)
    return None


def _plain(header: list[str]) -> list[str]:
    """Return the names without units, case or punctuation: `X min (px)` becomes `xmin`."""
    return [re.sub(r"\(.*\)|\[.*\]|[\W_]", "", name).lower() for name in header]


def _class_column(free: dict[int, str], header: list[str]) -> int | None:
    for pattern in _CLASS:
        match [column for column, name in free.items() if re.fullmatch(pattern, name)]:
            case [column]:
                return column
            case [first, second, *_]:
                either = f"{header[first]!r} or {header[second]!r}"
                raise ValueError(f"the class could be in {either}; call the right one `class_name`")
    if free:
        others = ", ".join(repr(header[column]) for column in free)
        raise ValueError(f"none of {others} is named as the class; call that column `class`")
    return None
