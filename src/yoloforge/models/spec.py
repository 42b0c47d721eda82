"""The spec that every model file carries, so that it needs no second file. It needs no PyTorch."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open

from yoloforge.config.catalogue import PUBLISHED, Anchors, coarsest_stride, head_of
from yoloforge.config.schema import SWITCHES, ArchConfig
from yoloforge.errors import ModelError

ActivationName = Literal["leaky", "silu"]

FORMAT = 4
"""The version of the spec in a model file. No release wrote an earlier one."""
_KEY = "yoloforge"


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ArchConfig):
    """All that is needed, beside its tensors, to build a model and to predict with it."""

    classes: tuple[str, ...]
    """The class names, in the order of the outputs. The file of a backbone alone has none."""
    anchors: Anchors
    """The anchors, in pixels of the input. A head without anchors has none."""
    activation: ActivationName | None = None
    """The activation that imported weights need. None is the published model's."""
    darknet_reorg: bool = False
    """Whether YOLOv2's passthrough shuffles as Darknet's does, which weights from Darknet need."""
    class_tower: int | None = None
    """The width of the anchor-free head's class tower, where it came with trained weights."""
    imported: bool = False
    """Whether `yoloforge import` wrote the file, and so may write it again."""
    fused: bool = False
    """Whether the tensors are in their deployment form, with batch norm fused."""
    max_detections: int = 300
    """The most detections that NMS keeps for one image."""
    confidence: float = 0.25
    """The detector's default score threshold. An export has the one with the best F1 on val."""
    extent: tuple[float, float] = (1.0, 1.0)
    """The shares of the resolution that most images need across and down. Training has it all."""

    @classmethod
    def of(cls, model: ArchConfig, classes: tuple[str, ...], anchors: Anchors) -> "ModelSpec":
        """Return the spec for these settings. The anchors are dropped if its head has none."""
        settings = {field.name: getattr(model, field.name) for field in fields(ArchConfig)}
        anchors = anchors if head_of(model).has_anchors else ()
        return cls(**settings, classes=classes, anchors=anchors)

    @property
    def input_size(self) -> tuple[int, int]:
        """The width and height of the usual input."""
        return self._smallest_input(self.extent)

    @property
    def strides(self) -> tuple[int, ...]:
        """The stride of each detection level, finest first."""
        return PUBLISHED[self.name].strides

    @property
    def is_square(self) -> bool:
        return len(set(self.input_size)) == 1

    def input_size_for(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return an input size that holds an image of `size` at the trained scale.

        That is the usual input wherever it is large enough.
        """
        usual = self.input_size
        needed = self._smallest_input((size[0] / max(size), size[1] / max(size)))
        return usual if needed[0] <= usual[0] and needed[1] <= usual[1] else needed

    def _smallest_input(self, extent: tuple[float, float]) -> tuple[int, int]:
        stride = coarsest_stride(self.name)
        needed = (max(1, round(share * self.resolution)) for share in extent)
        width, height = (stride * math.ceil(side / stride) for side in needed)
        return width, height

    @property
    def switches(self) -> dict[str, Any]:
        """The settings that override a field of the published architecture, by name."""
        names = ("activation", *SWITCHES)
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def of_backbone(self) -> "ModelSpec":
        """Return a spec with only the settings that decide the backbone."""
        if self.backbone:
            return ModelSpec(backbone=self.backbone, classes=(), anchors=())
        names = ("name", "depth", "width", "compound", "activation", "e_elan", "rep_conv")
        return ModelSpec(**{name: getattr(self, name) for name in names}, classes=(), anchors=())

    def to_metadata(self) -> dict[str, str]:
        """Return the spec as a safetensors or ONNX file's metadata."""
        # There is one key only, because safetensors writes several in a random order.
        return {_KEY: json.dumps({"format": FORMAT, **asdict(self)}, sort_keys=True)}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str] | None, path: Path) -> "ModelSpec":
        """Read the spec from the metadata of the model file at `path`."""
        if not metadata or _KEY not in metadata:
            raise ModelError(f"{path}: not a yoloforge model; use a file from build/export/")
        values = json.loads(metadata[_KEY])
        version = values.pop("format")
        if version > FORMAT:
            raise ModelError(f"{path}: model format {version} is too new; upgrade yoloforge")
        if version < FORMAT:
            raise ModelError(
                f"{path}: model format {version} is from before the first release, and this reads "
                f"{FORMAT}; train or import the model again"
            )
        values["classes"] = tuple(values["classes"])
        values["anchors"] = tuple(tuple(map(tuple, level)) for level in values["anchors"])
        values["extent"] = tuple(values["extent"])
        return cls(**values)


def read_spec(path: Path) -> ModelSpec:
    """Read the spec of a safetensors model file, without loading its tensors."""
    try:
        with safe_open(path, "numpy") as file:
            return ModelSpec.from_metadata(file.metadata(), path)
    except SafetensorError as error:
        raise ModelError(f"{path}: damaged or not safetensors ({error}); export again") from None
