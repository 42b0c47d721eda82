"""The shards' images as files: upright and in RGB, so that any browser shows what the model saw."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from yoloforge.data.images import decode
from yoloforge.data.records import Read
from yoloforge.data.shards import Split
from yoloforge.utils.files import atomic_write
from yoloforge.utils.parallel import on_all_cores


def picture_path(entry: Mapping[str, Any], cache: Path) -> Path:
    """Return where the image with this COCO entry is unpacked."""
    return cache / "pictures" / f"{entry['sha256'][:32]}.jpg"


def unpack(splits: list[Split], cache: Path) -> None:
    """Write each image that the cache lacks, as a JPEG file."""
    missing = {
        path: split.reader(index)
        for split in splits
        for index, entry in enumerate(split.images)
        if not (path := picture_path(entry, cache)).exists()
    }
    list(on_all_cores(_save, list(missing.items()), "Unpacking images"))


def _save(picture: tuple[Path, Read]) -> None:
    path, read = picture
    with atomic_write(path) as draft:
        decode(read()).save(draft, quality=95)
