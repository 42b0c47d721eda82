"""The settings that a search chooses among, and seeded draws from them."""

import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle, islice, product
from typing import Any

from yoloforge.config.catalogue import round_to_stride
from yoloforge.config.schema import Params, Shape

SHAPE_KEYS = ("model.depth", "model.width", "model.resolution")

_MAX_DRAWS = 5000
_RANGE_KEYS = {"from", "to", "min", "max", "low", "high"}
"""Keys that mark a mapping as a range, even a mistyped one, and not as a section."""

# One step of compound scaling nearly doubles the FLOPs (EfficientNet: Tan and Le, 2019).
_DEPTH_STEP = 1.2
_WIDTH_STEP = 1.1
_RESOLUTION_STEP = 1.15


@dataclass(frozen=True)
class Range:
    """A continuous axis of the search, written `{from: low, to: high}` in params.yaml."""

    low: float
    high: float

    def at(self, fraction: float) -> float:
        """Return the value that lies `fraction` of the way up, rounded to three digits.

        The scale is logarithmic if `low` is positive, and otherwise linear.
        """
        if self.low > 0:
            value = self.low * (self.high / self.low) ** fraction
        else:
            value = self.low + (self.high - self.low) * fraction
        return min(max(float(f"{value:.3g}"), self.low), self.high)


def shapes(params: Params) -> list[Shape]:
    """Return the shapes to search: by compound scaling, or else the grid of the three lists."""
    model = params.model
    search = params.search
    if not search.compound_steps:
        lists = product(search.depth, search.width, search.resolution)
        return [Shape(depth=d, width=w, resolution=r) for d, w, r in lists]
    return [
        Shape(
            depth=round(model.depth * _DEPTH_STEP**steps, 3),
            width=round(model.width * _WIDTH_STEP**steps, 3),
            resolution=round_to_stride(model.resolution * _RESOLUTION_STEP**steps, model.name),
        )
        for steps in search.compound_steps
    ]


def other_axes(section: Mapping[Any, Any] | None, prefix: str = "") -> dict[str, Any]:
    """Return the axes of `search.others` by dotted name, whether written dotted or nested."""
    axes: dict[str, Any] = {}
    for name, value in (section or {}).items():
        if isinstance(value, Mapping) and value.keys() == {"from", "to"}:
            axes[f"{prefix}{name}"] = Range(value["from"], value["to"])
        elif not isinstance(value, Mapping) or not value or value.keys() & _RANGE_KEYS:
            axes[f"{prefix}{name}"] = value
        else:
            axes |= other_axes(value, f"{prefix}{name}.")
    return dict(sorted(axes.items()))


def draws(params: Params) -> Iterator[dict[str, Any]]:
    """Yield seeded samples of the search space, each as settings by dotted name.

    No combination of the lists comes twice before all have come.
    """
    rng = random.Random(params.seed)
    axes = other_axes(params.search.others)
    ranges = {key: axis for key, axis in axes.items() if isinstance(axis, Range)}
    lists = {key: axis for key, axis in axes.items() if key not in ranges}
    choices: list[list[Any]] = [shapes(params), *lists.values()]
    if math.prod(map(len, choices)) <= _MAX_DRAWS:
        grid = list(product(*choices))
    else:
        grid = [tuple(map(rng.choice, choices)) for _ in range(_MAX_DRAWS)]
    rng.shuffle(grid)
    for shape, *values in islice(cycle(grid), _MAX_DRAWS if ranges else len(grid)):
        yield {
            **dict(zip(SHAPE_KEYS, (shape.depth, shape.width, shape.resolution), strict=True)),
            **dict(zip(lists, values, strict=True)),
            **{key: axis.at(rng.random()) for key, axis in ranges.items()},
        }


def settings_of(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that a row of search.csv chose, by dotted name."""
    shape = {key: row[key.removeprefix("model.")] for key in SHAPE_KEYS}
    return shape | {key: value for key, value in row.items() if "." in key}
