"""Label Studio's JSON and JSON-MIN: a list of tasks, with shapes in percent of the image."""

import re
from collections import defaultdict
from typing import Any
from urllib.parse import unquote

from yoloforge.data.formats import parsing
from yoloforge.data.formats.parsing import declared_size, parse_json, parse_number
from yoloforge.data.records import Dataset, Label, Record, class_name
from yoloforge.data.source.files import File
from yoloforge.data.source.index import SourceIndex, stem_and_suffix
from yoloforge.structures.box_formats import Box, Size

Region = dict[str, Any]

_NAME_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")
_WITHOUT_BOX = ("brushlabels", "keypointlabels")


def label_files(source: SourceIndex) -> list[File]:
    def is_export(file: File) -> bool:
        return not file.sniff(4096).lstrip().startswith("{") and bool(
            re.search(f'"({"|".join(_NAME_KEYS[:3])}|original_width)"', file.sniff())
        )

    return list(filter(is_export, source.offered(".json")))


def read(source: SourceIndex, files: list[File]) -> Dataset:
    dataset = Dataset("label-studio")
    for file in files:
        with dataset.faults_at(file):
            for index, task in enumerate(parse_json(file), 1):
                with dataset.faults_at(f"{file}: task number {index}"):
                    _read_task(task, file, source, dataset)
    return dataset


def _read_task(task: Any, file: File, source: SourceIndex, dataset: Dataset) -> None:
    written = _image_path(task.get("data", task))
    split = source.split_of_list(file)
    if not (image := source.image_named(written, file, split)):
        dataset.note_missing(written, file.name)
        return
    if (regions := _regions(task, image.name, dataset)) is None:
        dataset.note("unlisted_image", image.name, "its task was skipped or not done; left out")
        return
    sizes = (declared_size(r.get("original_width"), r.get("original_height")) for r in regions)
    size = next(filter(None, sizes), None)
    labels = []
    for region in regions:
        if kinds := [key for key in _WITHOUT_BOX if key in region]:
            dataset.note_shapes(image.name, kinds)
        elif box := _box(region, size):
            names = [name for key in _NAME_KEYS for name in region.get(key, [])]
            labels += [Label(class_name(name), box) for name in names or [None]]
    split = split or source.split(image)
    record = Record(image.name, image.read, tuple(labels), file.name, split, size, not size)
    dataset.records.append(record)


def _image_path(data: dict[str, Any]) -> str:
    """Return a task's image path, from an upload, a local link or a URL in a field of any name."""
    paths = {
        key: unquote(value.rpartition("?d=")[2].partition("?")[0])
        for key, value in data.items()
        if isinstance(value, str)
    }
    images = [path for path in paths.values() if stem_and_suffix(path.lower())[1]]
    if not ("image" in paths or images):
        raise ValueError("its data names no image")
    return paths.get("image") or images[0]


def _regions(task: Any, image: str, dataset: Dataset) -> list[Region] | None:
    """Return the regions that a person drew, or None if nobody finished the task.

    A model's predictions are never read.
    """
    if "data" not in task:  # JSON-MIN, which has a list of regions under each control's name
        lists = [value for value in task.values() if isinstance(value, list)]
        drawn = [region for regions in lists for region in regions if isinstance(region, dict)]
        return drawn if drawn or task.get("annotation_id") else None
    annotations = task.get("annotations") or task.get("completions") or []
    done = [each for each in annotations if not each.get("was_cancelled")]
    if not done:
        return None
    chosen = max(
        reversed(done), key=lambda a: (bool(a.get("ground_truth")), a.get("updated_at", ""))
    )
    if len(done) > 1:
        which = "the ground truth" if chosen.get("ground_truth") else "the latest"
        dataset.note("several_annotations", image, f"was labelled {len(done)} times; kept {which}")
    regions: dict[object, Region] = defaultdict(dict)
    for index, result in enumerate(chosen["result"]):  # a shape and its class may be two results
        regions[result.get("id", index)] |= result | result.get("value", {})
    return list(regions.values())


def _box(region: Region, size: Size | None) -> Box | None:
    """Return a region's box in pixels, or without a size in fractions. Text has no box."""
    across, down = (side / 100 for side in size or (1, 1))

    def point(x: str, y: str) -> parsing.Point:
        return parse_number(region[x], x) * across, parse_number(region[y], y) * down

    degrees = parse_number(region.get("rotation") or 0, "rotation")
    if degrees and not size:
        raise ValueError("a rotated shape needs original_width and original_height")
    if "points" in region:
        x1, y1, x2, y2 = parsing.enclosing_box(region["points"])
        return x1 * across, y1 * down, x2 * across, y2 * down
    if "radiusX" in region:
        return parsing.ellipse_bounds(point("x", "y"), point("radiusX", "radiusY"), degrees)
    if "x" in region or "width" in region:
        x, y = point("x", "y")
        width, height = point("width", "height")
        return parsing.rotated_box_bounds((x, y, x + width, y + height), degrees, (x, y))
    return None
