"""Boxes drawn on pictures."""

import colorsys
import math
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.metadata import distribution

from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]
CaptionedBox = tuple[Sequence[float], str, Colour]
"""A box, its caption and its colour."""


def class_colour(index: int) -> Colour:
    """Return a class's colour. Steps of the golden ratio keep neighbours far apart in hue."""
    red, green, blue = colorsys.hsv_to_rgb(0.618 * index % 1, 0.65, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """Load the font that matplotlib ships, without importing it. Pillow's has only ASCII."""
    file = distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf")
    return ImageFont.truetype(str(file), size)


def draw_boxes(image: Image.Image, marks: Iterable[CaptionedBox]) -> Image.Image:
    """Return a copy of an image with boxes drawn on it."""
    picture = image.copy()
    line = max(1, round(max(image.size) / 400))
    pen = ImageDraw.Draw(picture)
    font = _font(4 + 5 * line)
    for (x1, y1, x2, y2), caption, colour in marks:
        pen.rectangle((x1, y1, x2, y2), outline=colour, width=line)
        if caption:
            _, _, width, height = pen.textbbox((0, 0), caption, font)
            x = max(0, min(x1, picture.width - width - 2))
            y = max(0, y1 - height - 1)
            pen.rectangle((x, y, x + width + 2, y + height + 1), fill=colour)
            pen.text((x + 1, y), caption, "black", font)
    return picture


def contact_sheet(pictures: Sequence[Image.Image], columns: int = 4, gap: int = 4) -> Image.Image:
    """Lay pictures of one size out in rows."""
    width, height = (side + gap for side in pictures[0].size)
    columns = min(columns, len(pictures))
    rows = math.ceil(len(pictures) / columns)
    sheet = Image.new("RGB", (columns * width - gap, rows * height - gap), "white")
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (index % columns * width, index // columns * height))
    return sheet
