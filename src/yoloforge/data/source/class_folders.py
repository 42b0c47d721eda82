"""A classification dataset: one folder of images for each class."""

from pathlib import Path

from yoloforge.data.images import IMAGE_SUFFIXES
from yoloforge.data.source.files import walk
from yoloforge.errors import DatasetError
from yoloforge.utils.files import digest, file_digest

_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}


def class_folders(source: Path) -> dict[str, list[Path]]:
    """Return each class's images, at any depth in its folder."""
    if not source.is_dir():
        raise DatasetError(f"pretrain.source: {source} is not a folder")
    classes: dict[str, list[Path]] = {}
    for path in walk(source):
        if path.suffix.lower() in IMAGE_SUFFIXES:
            name, *below = path.relative_to(source).parts
            if not below:
                raise DatasetError(f"{path}: has no class; move it into the folder of one")
            classes.setdefault(name, []).append(path)
    if splits := [name for name in classes if name.lower() in _SPLIT_NAMES]:
        raise DatasetError(
            f"pretrain.source: {source} holds splits ({', '.join(splits)}), not classes; "
            "name the folder of the training split"
        )
    if len(classes) < 2:
        raise DatasetError(
            f"pretrain.source: {source} needs a folder of images for each of two or more classes"
        )
    return classes


def class_folders_digest(source: Path) -> str:
    """Return a hash of the images' content, class by class."""
    return digest([list(map(file_digest, paths)) for paths in class_folders(source).values()])
