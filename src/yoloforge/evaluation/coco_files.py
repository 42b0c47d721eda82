"""The reading of anyone's COCO labels and results for scoring, with errors that name the fault."""

from collections import Counter
from pathlib import Path
from typing import Any, NotRequired, TypeVar

from pydantic import FiniteFloat, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from yoloforge.data.shards import Coco
from yoloforge.errors import DatasetError, listing
from yoloforge.utils import console
from yoloforge.utils.files import read_json

T = TypeVar("T")


class _Entry(TypedDict):
    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]


class _Annotation(_Entry):
    area: NotRequired[FiniteFloat]
    iscrowd: NotRequired[int]


class _Result(_Entry):
    score: FiniteFloat


class _Image(TypedDict):
    id: int | str
    file_name: NotRequired[Any]
    sha256: NotRequired[Any]
    leak: NotRequired[Any]


class _Category(TypedDict):
    id: int
    name: str


class _Labels(TypedDict):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]


def read_for_scoring(labels_file: Path, results_file: Path) -> tuple[Coco, list[dict[str, Any]]]:
    """Return checked labels and results. Classes that share a name get their ids added to it."""
    labels = _read(labels_file, _Labels, "COCO labels")
    results = _read(results_file, list[_Result], "a list of COCO results")
    images = {image["id"] for image in labels["images"]}
    classes = {category["id"] for category in labels["categories"]}
    if len(set(map(type, images))) > 1:
        raise DatasetError(f"{labels_file}: some image ids are numbers and some text; use one kind")
    for number, entry in enumerate(labels["annotations"], 1):
        if entry["image_id"] not in images or entry["category_id"] not in classes:
            raise DatasetError(
                f"{labels_file}: annotation number {number} has image_id {entry['image_id']!r} and "
                f"category_id {entry['category_id']}, but the file does not list both"
            )
    strays = [result["image_id"] for result in results if result["image_id"] not in images]
    if strays:
        raise DatasetError(
            f"{results_file}: {len(strays)} detections are in images that {labels_file} does not "
            f"have, such as id {strays[0]!r}; score against the labels of the same split"
        )
    strays = [result["category_id"] for result in results if result["category_id"] not in classes]
    if strays:
        console.warn(
            f"{results_file}: {len(strays)} detections are not scored, since {labels_file} has no "
            f"such category, as with id {strays[0]}; check that both number the classes alike"
        )
    names = Counter(category["name"] for category in labels["categories"])
    for category in labels["categories"]:
        if names[category["name"]] > 1:
            category["name"] += f" ({category['id']})"

    def plain(entries: list[Any]) -> list[dict[str, Any]]:
        return [{**entry, "bbox": list(entry["bbox"])} for entry in entries]

    return {**labels, "annotations": plain(labels["annotations"])}, plain(results)


def _read(path: Path, kind: type[T], description: str) -> T:
    try:
        return TypeAdapter(kind).validate_python(read_json(path))
    except ValidationError as error:
        faults = [
            f"{'.'.join(map(str, e['loc'])) or 'the file'}: {e['msg']}" for e in error.errors()
        ]
        raise DatasetError(f"{path}: not {description}:{listing(faults, most=5)}") from None
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"{path}: not valid JSON ({error})") from None
