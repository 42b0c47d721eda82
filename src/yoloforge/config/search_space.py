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

_MOST_DRAWS = 5000
_MEANT_AS_A_RANGE = {"from", "to", "min", "max", "low", "high"}
_DEPTH_STEP, _WIDTH_STEP, _RESOLUTION_STEP = 1.2, 1.1, 1.15
"""Together they nearly double the arithmetic (EfficientNet: Tan and Le, 2019)."""


@dataclass(frozen=True)
class Range:
    low: float
    high: float

    def at(self, share: float) -> float:
        """On a log scale where there is one, and to three digits, for a person to read."""
        if self.low > 0:
            value = self.low * (self.high / self.low) ** share
        else:
            value = self.low + (self.high - self.low) * share
        return min(max(float(f"{value:.3g}"), self.low), self.high)


def shapes(params: Params) -> list[Shape]:
    """Those along the compound-scaling rule, or else every combination of the three lists."""
    model, search = params.model, params.search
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
    """`search.others` by dotted name, whether it was written so or nested."""
    axes: dict[str, Any] = {}
    for name, value in (section or {}).items():
        if isinstance(value, Mapping) and value.keys() == {"from", "to"}:
            axes[f"{prefix}{name}"] = Range(value["from"], value["to"])
        elif not isinstance(value, Mapping) or not value or value.keys() & _MEANT_AS_A_RANGE:
            axes[f"{prefix}{name}"] = value
        else:
            axes |= other_axes(value, f"{prefix}{name}.")
    return dict(sorted(axes.items()))


def draws(params: Params) -> Iterator[dict[str, Any]]:
    """Settings by dotted name. No combination of the lists comes twice before all have come."""
    rng, axes = random.Random(params.seed), other_axes(params.search.others)
    ranges = {key: axis for key, axis in axes.items() if isinstance(axis, Range)}
    lists = {key: axis for key, axis in axes.items() if key not in ranges}
    choices: list[list[Any]] = [shapes(params), *lists.values()]
    if math.prod(map(len, choices)) <= _MOST_DRAWS:
        grid = list(product(*choices))
    else:
        grid = [tuple(map(rng.choice, choices)) for _ in range(_MOST_DRAWS)]
    rng.shuffle(grid)
    for shape, *values in islice(cycle(grid), _MOST_DRAWS if ranges else len(grid)):
        yield {
            **dict(zip(SHAPE_KEYS, (shape.depth, shape.width, shape.resolution), strict=True)),
            **dict(zip(lists, values, strict=True)),
            **{key: axis.at(rng.random()) for key, axis in ranges.items()},
        }


def settings_of(row: Mapping[str, Any]) -> dict[str, Any]:
    """What a row of search.csv chose, by dotted name."""
    shape = {key: row[key.removeprefix("model.")] for key in SHAPE_KEYS}
    return shape | {key: value for key, value in row.items() if "." in key}
