"""What a model file says of itself, so that it needs no second file."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from yoloforge.config.catalogue import coarsest_stride
from yoloforge.config.schema import SWITCHES, ArchConfig
from yoloforge.errors import ModelError
from yoloforge.models.architectures import (
    PUBLISHED,
    ActivationName,
    Anchors,
    ArchDef,
    Yolov7Arch,
    scale_width,
)

FORMAT = 4
"""Earlier formats have fewer fields, and read as their defaults."""
_KEY = "yoloforge"


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ArchConfig):
    classes: tuple[str, ...]
    """There are none in the file of a backbone alone."""
    anchors: Anchors
    """In pixels of the input. The anchor-free head has none."""
    activation: ActivationName | None = None
    darknet_reorg: bool = False
    """Whether YOLOv2's passthrough shuffles as Darknet's does, which weights from Darknet need."""
    class_tower: int | None = None
    """The width of the anchor-free head's class tower, where it came with trained weights."""
    imported: bool = False
    """Whether `yoloforge import` wrote the file, and so may write it again."""
    fused: bool = False
    max_detections: int = 300
    confidence: float = 0.25
    """The predictor's threshold. An export has the one with the best F1 on val."""
    extent: tuple[float, float] = (1.0, 1.0)
    """The shares of the resolution that most images need across and down. Training has it all."""

    @classmethod
    def of(cls, design: ArchConfig, classes: tuple[str, ...], anchors: Anchors) -> "ModelSpec":
        settings = {field.name: getattr(design, field.name) for field in fields(ArchConfig)}
        return cls(**settings, classes=classes, anchors=() if design.anchor_free else anchors)

    @property
    def input_size(self) -> tuple[int, int]:
        """Width and height of the usual input."""
        return self._least_input(self.extent)

    @property
    def strides(self) -> tuple[int, ...]:
        return self.arch.strides

    @property
    def is_square(self) -> bool:
        return len(set(self.input_size)) == 1

    def input_size_for(self, size: tuple[int, int]) -> tuple[int, int]:
        """The input that holds an image of `size` at the trained scale: if it can, the usual."""
        usual = self.input_size
        needed = self._least_input((size[0] / max(size), size[1] / max(size)))
        return usual if needed[0] <= usual[0] and needed[1] <= usual[1] else needed

    def _least_input(self, extent: tuple[float, float]) -> tuple[int, int]:
        stride = coarsest_stride(self.name)
        needed = (max(1, round(share * self.resolution)) for share in extent)
        width, height = (stride * math.ceil(side / stride) for side in needed)
        return width, height

    @property
    def switches(self) -> dict[str, Any]:
        """Where the network departs from the published one, or says outright that it does not."""
        names = ("activation", *SWITCHES)
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @property
    def arch(self) -> ArchDef:
        plan = PUBLISHED[self.name].arch
        if isinstance(plan, Yolov7Arch):
            plan = plan.compounded(self.compound)
        switches = {name: value for name, value in self.switches.items() if hasattr(plan, name)}
        return replace(plan.scaled(self.depth, self.width), **switches)

    @property
    def class_tower_width(self) -> int:
        for_classes = scale_width(len(self.classes) + scale_width(60, self.width), 1)
        return self.class_tower or max(self.arch.lead_widths[0], for_classes)

    def of_backbone(self) -> "ModelSpec":
        """Only what decides the backbone."""
        own = ("name", "depth", "width", "compound", "activation", "e_elan", "rep_conv")
        settings = {name: getattr(self, name) for name in (["backbone"] if self.backbone else own)}
        return ModelSpec(**settings, classes=(), anchors=())

    def to_metadata(self) -> dict[str, str]:
        # One key only: safetensors writes several in a random order.
        return {_KEY: json.dumps({"format": FORMAT, **asdict(self)}, sort_keys=True)}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str] | None, path: Path) -> "ModelSpec":
        if not metadata or _KEY not in metadata:
            raise ModelError(f"{path}: not a yoloforge model; use a file from build/export/")
        values = json.loads(metadata[_KEY])
        if (found := values.pop("format")) > FORMAT:
            raise ModelError(f"{path}: model format {found} is too new; upgrade yoloforge")
        values["classes"] = tuple(values["classes"])
        values["anchors"] = tuple(tuple(map(tuple, level)) for level in values["anchors"])
        values["extent"] = tuple(values.get("extent", cls.extent))
        return cls(**values)
