"""The demo: a recipe file from which scenes of shapes are drawn, with exact labels.

Shapes differ in size, proportion, angle and colour, and hide one another. Clutter has the same
colours, so a model must look at outlines, and it makes genuine errors.
"""

import io
from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from yoloforge.data.records import SPLITS, Dataset, Label, Record
from yoloforge.data.source.files import File
from yoloforge.data.source.index import SourceIndex
from yoloforge.errors import DatasetError
from yoloforge.structures.box_formats import Box
from yoloforge.utils.yaml_files import parse_yaml

_KEY = "yoloforge_demo"
_SIZES = ((320, 240), (240, 320), (288, 288), (320, 256))
_OVERSAMPLE = 2
_MAX_HIDDEN = 0.35
_MAX_IMAGES = 200_000

Points = NDArray[np.float64]


def _polygon(corners: int, radii: tuple[float, ...] = (1.0,)) -> Points:
    angles = np.arange(corners) * 2 * np.pi / corners
    return np.stack([np.cos(angles), np.sin(angles)], 1) * np.resize(radii, corners)[:, None]


_OUTLINES = {
    "disc": _polygon(48),
    "ring": _polygon(48),
    "square": _polygon(4),
    "triangle": _polygon(3),
    "star": _polygon(10, (1.0, 0.45)),
}


def label_files(source: SourceIndex) -> list[File]:
    return [file for file in source.offered(".yaml") if _KEY in file.sniff()]


def read(source: SourceIndex, files: list[File]) -> Dataset:
    seed, counts = _read_recipe(files[0])
    dataset = Dataset(
        "demo", {name: number for number, name in enumerate(_OUTLINES)}, files[0].name
    )
    for split, count in counts.items():
        for index in range(count):
            image, labels = _scene(np.random.default_rng([seed, SPLITS.index(split), index]))
            name = f"{split}/{index:05}.jpg"
            dataset.records.append(
                Record(name, partial(bytes, image), labels, files[0].name, split)
            )
    return dataset


def _read_recipe(file: File) -> tuple[int, dict[str, int]]:
    match parse_yaml(file.text(), file):
        case {"yoloforge_demo": 1, "seed": int(seed), "images": dict(counts)} if seed >= 0 and all(
            split in SPLITS and count in range(_MAX_IMAGES + 1) for split, count in counts.items()
        ):
            return seed, {split: int(count) for split, count in counts.items()}
    raise DatasetError(
        f"{file}: a recipe needs `{_KEY}: 1`, a `seed` of 0 or more, and under `images` "
        f"a count of at most {_MAX_IMAGES:,} for each of {', '.join(SPLITS)}"
    )


def _scene(rng: np.random.Generator) -> tuple[bytes, tuple[Label, ...]]:
    """Draw a scene, and return it as a JPEG file with its labels."""
    size = _SIZES[rng.integers(len(_SIZES))]
    shades = rng.uniform(20, 110, 3) + rng.normal(0, 16, (4, 4, 3))
    canvas = Image.fromarray(shades.clip(0, 255).astype(np.uint8))
    canvas = canvas.resize((size[0] * _OVERSAMPLE, size[1] * _OVERSAMPLE))
    pen = ImageDraw.Draw(canvas)
    for _ in range(rng.integers(3, 10)):
        stroke = rng.uniform(0, canvas.size) + rng.normal(0, 45, (4, 2)).cumsum(0)
        pen.line(stroke.ravel().tolist(), _colour(rng), width=int(rng.integers(2, 8)))

    labels: list[Label] = []
    for _ in range(rng.integers(2, 10)):
        name = list(_OUTLINES)[rng.integers(len(_OUTLINES))]
        points = _placed(_OUTLINES[name], size, rng)
        x1, y1 = points.min(0).tolist()
        x2, y2 = points.max(0).tolist()
        if any(_hides((x1, y1, x2, y2), label.box) for label in labels):
            continue
        hole = round(0.2 * min(x2 - x1, y2 - y1) * _OVERSAMPLE) if name == "ring" else 0
        colour = _colour(rng)
        outline = (points * _OVERSAMPLE).ravel().tolist()
        pen.polygon(outline, None if hole else colour, colour, max(hole, 1))
        labels.append(Label(name, (x1, y1, x2, y2)))

    pixels = np.asarray(canvas.reduce(_OVERSAMPLE)) + rng.integers(-8, 9, (*size[::-1], 1))
    encoded = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(encoded, "JPEG", quality=88)
    return encoded.getvalue(), tuple(labels)


def _placed(outline: Points, size: tuple[int, int], rng: np.random.Generator) -> Points:
    """Return the outline stretched, rotated and scaled, at a random place wholly in the image."""
    radius = np.exp(rng.uniform(np.log(13), np.log(64)))
    stretch = np.exp(rng.uniform(-0.25, 0.25))
    angle = rng.uniform(0, 2 * np.pi)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    points = outline @ rotation * (radius * stretch, radius / stretch)
    return points + rng.uniform(-points.min(0), size - points.max(0))


def _hides(upper: Box, lower: Box) -> bool:
    width = min(upper[2], lower[2]) - max(upper[0], lower[0])
    height = min(upper[3], lower[3]) - max(upper[1], lower[1])
    lower_area = (lower[2] - lower[0]) * (lower[3] - lower[1])
    return max(width, 0) * max(height, 0) > _MAX_HIDDEN * lower_area


def _colour(rng: np.random.Generator) -> tuple[int, ...]:
    channels = rng.integers(40, 256, 3)
    channels[rng.integers(3)] = rng.integers(170, 256)
    return tuple(channels.tolist())
