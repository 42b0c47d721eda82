"""Parsers of documents, numbers and shapes, which the readers share."""

import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from yoloforge.data.source.files import File
from yoloforge.structures.box_formats import Box, Size

Point = tuple[float, float]

MAX_FRACTION = 1.5
"""A coordinate past this is taken for pixels, and not for a box that overhangs its image."""
CROWD_FLAGS = ("iscrowd", "crowd", "difficult", "isgroupof")


def parse_json(file: File, each_object: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(file.text(), object_hook=each_object)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON ({error})") from None


def has_root(file: File, tag: str) -> bool:
    """Return whether an XML file's first element is this one, even if it is not well formed."""
    found = re.search(r"<(?:\w+:)?(\w+)[\s/>]", re.sub(r"(?s)<!--.*?-->", "", file.sniff(65_536)))
    return bool(found and found[1] == tag)


def parse_xml(file: File) -> Element:
    """Parse an XML file, with every tag in lower case and out of its namespace."""
    try:
        root = ElementTree.fromstring(file.read().lstrip(b"\r\n\t "))
    except DefusedXmlException:
        raise ValueError(
            "declares XML entities, which can expand without end; remove them"
        ) from None
    except ParseError as error:
        raise ValueError(f"not valid XML ({error})") from None
    except (LookupError, ValueError) as error:
        raise ValueError(f"{error}; save it again as UTF-8") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def parse_number(value: Any, what: str) -> float:
    """Parse a finite number, which an error calls `what`.

    It may have a decimal comma, as programs on Windows write where their user's language has one.
    """
    try:
        parsed = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (OverflowError, TypeError, ValueError):
        parsed = math.nan
    if not math.isfinite(parsed):
        raise ValueError(f"{what} is {value!r}, but must be a number")
    return parsed


def is_set(flag: object) -> bool:
    """Return whether a flag is true, as JSON, XML or a spreadsheet writes it.

    Open Images has -1 for unknown, which is not set.
    """
    return bool(flag) and str(flag).strip().lower() in ("1", "1.0", "1,0", "true", "yes")


def declared_size(width: Any, height: Any) -> Size | None:
    """Return the image size that a label file gives, or None where it has nothing or 0."""
    size = (
        round(parse_number(width or 0, "the width")),
        round(parse_number(height or 0, "the height")),
    )
    return size if min(size) > 0 else None


def enclosing_box(points: Iterable[Sequence[Any]]) -> Box:
    """Return the smallest upright box that holds these points."""
    pairs = [(parse_number(x, "a point's x"), parse_number(y, "a point's y")) for x, y in points]
    if not pairs:
        raise ValueError("a shape has no points")
    xs, ys = zip(*pairs, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def rotated_box_bounds(box: Box, degrees: float, pivot: Point | None = None) -> Box:
    """Return the upright box around one that is rotated clockwise, by default about its centre."""
    if not degrees:
        return box
    pivot = pivot or ((box[0] + box[2]) / 2, (box[1] + box[3]) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    corners = [(x - pivot[0], y - pivot[1]) for x in box[::2] for y in box[1::2]]
    return enclosing_box(
        (pivot[0] + x * cos - y * sin, pivot[1] + x * sin + y * cos) for x, y in corners
    )


def ellipse_bounds(centre: Point, radii: Point, degrees: float = 0) -> Box:
    """Return the upright box around a rotated ellipse."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x, y = centre
    a, b = radii
    across = math.hypot(a * cos, b * sin)
    down = math.hypot(a * sin, b * cos)
    return x - across, y - down, x + across, y + down
