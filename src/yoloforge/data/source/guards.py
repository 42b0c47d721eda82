"""Keeps commands from writing into a dataset, or over labels that someone has edited."""

from pathlib import Path

from yoloforge.config.schema import DataParams
from yoloforge.data.shards import Coco
from yoloforge.data.source.files import is_archive, walk
from yoloforge.data.source.index import root_of
from yoloforge.errors import YoloforgeError
from yoloforge.utils.files import digest, read_json, write_json

_SEAL = "yoloforge_hash"


def dataset_roots(data: DataParams) -> list[Path]:
    """Return the folders or archives that are searched for the dataset's files.

    They need not exist.
    """
    images = Path(data.images) if data.images else None
    return [root for root in (root_of(Path(data.source), images), images) if root]


def refuse_inside_dataset(out: Path, data: DataParams, option: str) -> None:
    """Raise if `out` is in a folder that is searched for the dataset's files, even by a link."""
    roots = [root for root in dataset_roots(data) if root.exists()]
    below = {file.parent for root in roots if not is_archive(root) for file in walk(root)}
    folders = {folder.resolve() for folder in {*roots, *below}}
    if inside := folders & {out.resolve(), *out.resolve().parents}:
        raise YoloforgeError(
            f"{option} {out} would write into the dataset; use a folder outside {min(inside)}"
        )


def refuse_edited(path: Path, labels: Coco, option: str) -> None:
    """Raise unless the file is missing, is as `write_sealed` left it, or holds these labels."""
    if not path.exists():
        return
    try:
        found = read_json(path)
        seal = found["info"].pop(_SEAL, None)
    except (ValueError, LookupError, TypeError, AttributeError):
        found = seal = None
    if digest(found) not in (seal, digest(labels)):
        raise YoloforgeError(
            f"{option} {path.parent} would overwrite {path}, which is not as yoloforge wrote it; "
            "use another folder"
        )


def write_sealed(path: Path, labels: Coco) -> None:
    """Write labels with a hash of their content, by which an edit shows."""
    write_json(path, labels | {"info": labels["info"] | {_SEAL: digest(labels)}}, indent=None)
