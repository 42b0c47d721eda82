"""A box as plain numbers, and its conversion to and from COCO's form."""

Box = tuple[float, float, float, float]
"""A box as x1, y1, x2, y2, in pixels."""
PixelBox = tuple[int, int, int, int]
"""A `Box` of whole pixels."""
Size = tuple[int, int]
"""Width and height, in pixels."""


def to_xywh(box: Box) -> list[float]:
    """Return a box as COCO's x, y, width and height, to a thousandth of a pixel."""
    x1, y1, x2, y2 = box
    return [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)]


def from_xywh(bbox: list[float]) -> Box:
    """Return the corners of a box that is given as COCO's x, y, width and height."""
    x, y, width, height = bbox
    return x, y, round(x + width, 3), round(y + height, 3)
