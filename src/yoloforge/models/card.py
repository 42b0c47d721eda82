"""What a model file says of itself, so that it needs no second file."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from yoloforge.config import ModelName
from yoloforge.errors import ModelError
from yoloforge.models.families import FAMILIES, STOCK_RESOLUTION, Anchors, Blueprint

FORMAT = 1
_KEY = "yoloforge"


@dataclass(frozen=True, kw_only=True)
class Card:
    name: ModelName
    depth: float
    width: float
    resolution: int
    classes: tuple[str, ...]
    anchors: Anchors
    """In pixels of the input."""
    aux: bool = False
    fused: bool = False
    max_detections: int = 300

    @property
    def blueprint(self) -> Blueprint:
        return FAMILIES[self.name].scaled(self.depth, self.width)

    def to_metadata(self) -> dict[str, str]:
        # One key only: safetensors writes several in a random order.
        return {_KEY: json.dumps({"format": FORMAT, **asdict(self)}, sort_keys=True)}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str] | None, path: Path) -> "Card":
        if not metadata or _KEY not in metadata:
            raise ModelError(f"{path}: not a yoloforge model; use a file from build/export/")
        fields = json.loads(metadata[_KEY])
        if (found := fields.pop("format")) > FORMAT:
            raise ModelError(f"{path}: model format {found} is too new; upgrade yoloforge")
        fields["classes"] = tuple(fields["classes"])
        fields["anchors"] = tuple(tuple(map(tuple, level)) for level in fields["anchors"])
        return cls(**fields)


def anchors_at(resolution: int, anchors: Anchors) -> Anchors:
    """Rescales anchors that were made for an input of `STOCK_RESOLUTION`."""
    scale = resolution / STOCK_RESOLUTION
    return tuple(
        tuple((round(w * scale, 3), round(h * scale, 3)) for w, h in level) for level in anchors
    )
