"""What the readers share: documents, numbers and shapes."""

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

MOST_FRACTION = 1.5
"""A coordinate past this is taken for pixels, and not for a box that overhangs its image."""
CROWD_FLAGS = ("iscrowd", "crowd", "difficult", "isgroupof")


def json_in(file: File, each_object: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(file.text(), object_hook=each_object)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON ({error})") from None


def has_root(file: File, tag: str) -> bool:
    """Whether an XML file's first element is this one, even if the file is not well formed."""
    found = re.search(r"<(?:\w+:)?(\w+)[\s/>]", re.sub(r"(?s)<!--.*?-->", "", file.sniff(65_536)))
    return bool(found and found[1] == tag)


def xml_in(file: File) -> Element:
    """With every tag in lower case, and out of its namespace."""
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


def number(value: Any, what: str) -> float:
    """Programs on Windows write a decimal comma where their user's language has one."""
    try:
        parsed = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (OverflowError, TypeError, ValueError):
        parsed = math.nan
    if not math.isfinite(parsed):
        raise ValueError(f"{what} is {value!r}, but must be a number")
    return parsed


def is_set(flag: object) -> bool:
    """As JSON, XML or a spreadsheet writes it. Open Images has -1 for unknown."""
    return bool(flag) and str(flag).strip().lower() in ("1", "1.0", "1,0", "true", "yes")


def declared_size(width: Any, height: Any) -> Size | None:
    """Tools that could not tell write nothing, or 0."""
    size = round(number(width or 0, "the width")), round(number(height or 0, "the height"))
    return size if min(size) > 0 else None


def hull(points: Iterable[Sequence[Any]]) -> Box:
    pairs = [(number(x, "a point's x"), number(y, "a point's y")) for x, y in points]
    if not pairs:
        raise ValueError("a shape has no points")
    xs, ys = zip(*pairs, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def turned_box(box: Box, degrees: float, pivot: Point | None = None) -> Box:
    """The upright box around one that is turned clockwise, by default about its centre."""
    if not degrees:
        return box
    pivot = pivot or ((box[0] + box[2]) / 2, (box[1] + box[3]) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    corners = [(x - pivot[0], y - pivot[1]) for x in box[::2] for y in box[1::2]]
    return hull((pivot[0] + x * cos - y * sin, pivot[1] + x * sin + y * cos) for x, y in corners)


def ellipse_box(centre: Point, radii: Point, degrees: float = 0) -> Box:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    (x, y), (a, b) = centre, radii
    across, down = math.hypot(a * cos, b * sin), math.hypot(a * sin, b * cos)
    return x - across, y - down, x + across, y + down
