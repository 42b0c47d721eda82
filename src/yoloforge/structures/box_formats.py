"""A box as plain numbers, and its conversion to and from COCO's form."""

Box = tuple[float, float, float, float]
"""x1, y1, x2, y2, in pixels."""
Size = tuple[int, int]
"""Width and height, in pixels."""


def to_xywh(box: Box) -> list[float]:
    x1, y1, x2, y2 = box
    return [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)]


def from_xywh(bbox: list[float]) -> Box:
    x, y, width, height = bbox
    return x, y, round(x + width, 3), round(y + height, 3)
