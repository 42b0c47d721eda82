"""What a training's key is made of: the data, code and libraries that decide the weights."""

from functools import cache

from yoloforge.config.catalogue import PUBLISHED, ModelName
from yoloforge.data.shards import Coco, Split
from yoloforge.models.families.registry import FAMILIES
from yoloforge.utils.code_hash import PACKAGE, code_hashes, reach
from yoloforge.utils.files import digest

_LIBRARIES = ("torch", "numpy", "PIL", "cv2")
"""The libraries whose arithmetic, random numbers or decoding reach the weights."""
_PLUMBING = (
    "utils",
    "config/schema.py",
    "models/families/registry.py",
    "errors.py",
    "release.py",
    "__init__.py",
)
"""Our code that decides no weight. The settings count by their values, and not by their schema."""
_DATA_KEYS: dict[str, str] = {}
"""The keys made so far, by the split's hash, since each of a search's many jobs asks."""


@cache
def code_key(module: str, name: ModelName, *, uses_timm: bool) -> str:
    """Hash the code that a module reaches in training that model, and its libraries' versions."""
    other_families = {type(family).__module__ for family in FAMILIES.values()}
    other_families.remove(type(FAMILIES[PUBLISHED[name].family]).__module__)
    files = [
        file
        for file in reach(module, other_families).files
        if not any(file.is_relative_to(PACKAGE / part) for part in _PLUMBING)
    ]
    libraries = [*_LIBRARIES, "timm"] if uses_timm else _LIBRARIES
    return digest(code_hashes(files, libraries))


def data_key(split: Split) -> str:
    """Hash a split's pixels and boxes, with classes by position, so that no name counts."""
    if split.digest not in _DATA_KEYS:
        _DATA_KEYS[split.digest] = _data_key(split.coco)
    return _DATA_KEYS[split.digest]


def _data_key(coco: Coco) -> str:
    images, classes = (
        {entry["id"]: position for position, entry in enumerate(coco[kind])}
        for kind in ("images", "categories")
    )
    boxes = [
        (images[entry["image_id"]], classes[entry["category_id"]], entry["bbox"], entry["iscrowd"])
        for entry in coco["annotations"]
    ]
    return digest([image["sha256"] for image in coco["images"]], len(classes), boxes)
