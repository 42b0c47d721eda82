"""The model families, by the names that the catalogue gives them."""

from typing import Any

from yoloforge.config.catalogue import PUBLISHED
from yoloforge.config.schema import ArchConfig
from yoloforge.models.families.base import ArchDef, Family
from yoloforge.models.families.yolov2 import Yolov2
from yoloforge.models.families.yolov7 import Yolov7
from yoloforge.models.families.yolox import Yolox
from yoloforge.models.spec import ModelSpec

# Families are imported by name, and not discovered, because the code hashes follow imports.
FAMILIES: dict[str, Family[Any]] = {"yolov7": Yolov7(), "yolov2": Yolov2(), "yolox": Yolox()}


def family_of(model: ArchConfig) -> Family[ArchDef]:
    """Return the family of the model that these settings, or this spec, name."""
    return FAMILIES[PUBLISHED[model.name].family]


def arch_of(spec: ModelSpec) -> ArchDef:
    """Return the table that fixes the spec's layers."""
    return family_of(spec).arch(spec)
