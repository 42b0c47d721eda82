"""Writing predictions as they come: as drawn copies, or as a model-labelled dataset."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import count
from pathlib import Path

import cv2
import numpy as np

from yoloforge.data.exporting import LabelFormat, write_yolo_yaml, yolo_row
from yoloforge.data.tree import walk
from yoloforge.deploy.media import is_media
from yoloforge.deploy.predictions import Prediction
from yoloforge.errors import DatasetError
from yoloforge.files import json_list

RESULTS_FILE = "detections.json"

Write = Callable[[Prediction], object]


def writer(
    out: Path, labels: LabelFormat | None, classes: Sequence[str]
) -> AbstractContextManager[Write]:
    """Drawn copies replace earlier ones. Labels never do, since someone may have corrected them."""
    if labels not in (None, "coco", "yolo"):
        raise ValueError(f"labels is {labels!r}, but should be 'coco', 'yolo' or None")
    if out.is_file() or (labels and out.exists() and any(out.iterdir())):
        raise DatasetError(f"{out} is not empty; give a new folder")
    if out.exists() and not (out / RESULTS_FILE).exists() and any(map(is_media, walk(out))):
        raise DatasetError(f"{out} has pictures that it could overwrite; give a new folder")
    out.mkdir(parents=True, exist_ok=True)
    if labels is None:
        return _drawn(out)
    return _coco(out, classes) if labels == "coco" else _yolo(out, classes)


def _place(folder: Path, name: str) -> Path:
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def _drawn(out: Path) -> Iterator[Write]:
    video = cv2.VideoWriter()

    def write(prediction: Prediction) -> None:
        add(prediction.as_json())
        if prediction.frame is None:
            prediction.drawn().save(_place(out, f"{prediction.name}.jpg"), quality=92)
            return
        if prediction.frame == 0:  # which closes the one before
            path, codec = _place(out, f"{prediction.name}.mp4"), cv2.VideoWriter.fourcc(*"mp4v")
            rate, size = prediction.frames_per_second or 25, prediction.image.size
            if not video.open(str(path), cv2.CAP_FFMPEG, codec, round(rate, 2), size):
                raise DatasetError(f"{path}: OpenCV cannot write it, at {rate:g} frames a second")
        video.write(cv2.cvtColor(np.asarray(prediction.drawn()), cv2.COLOR_RGB2BGR))

    with ExitStack() as stack:
        stack.callback(video.release)
        add = stack.enter_context(json_list(stack.enter_context((out / RESULTS_FILE).open("w"))))
        yield write


def _keep_image(prediction: Prediction, out: Path) -> str:
    """Copies it to images/, and gives its name there."""
    if prediction.file and prediction.frame is None:
        name = f"{prediction.name}{prediction.file.suffix or '.jpg'}"
        shutil.copyfile(prediction.file, _place(out / "images", name))
    else:
        frame = "" if prediction.frame is None else f".frame{prediction.frame:06}"
        name = f"{prediction.name}{frame}.jpg"
        prediction.image.save(_place(out / "images", name), quality=95)
    return name


@contextmanager
def _yolo(out: Path, classes: Sequence[str]) -> Iterator[Write]:
    def write(prediction: Prediction) -> None:
        found, size = prediction.detections, prediction.image.size
        pairs = zip(found.classes.tolist(), found, strict=True)
        rows = [yolo_row(number, box, size) for number, (box, _, _) in pairs]
        path = _place(out / "labels", _keep_image(prediction, out)).with_suffix(".txt")
        path.write_text("".join(rows))

    write_yolo_yaml(out, {"train": "images"}, classes, note="Model-labelled, by yoloforge predict.")
    yield write


@contextmanager
def _coco(out: Path, classes: Sequence[str]) -> Iterator[Write]:
    """The annotations wait in a second file until the last image is written."""
    ids = {name: number for number, name in enumerate(classes, 1)}
    image_ids, annotation_ids = count(1), count(1)

    def write(prediction: Prediction) -> None:
        name, (width, height) = _keep_image(prediction, out), prediction.image.size
        add_image(
            {"id": (id_ := next(image_ids)), "file_name": name, "width": width, "height": height}
        )
        for entry in prediction.detections.as_coco(id_, ids):
            area = round(entry["bbox"][2] * entry["bbox"][3], 2)
            add_annotation({"id": next(annotation_ids), **entry, "area": area, "iscrowd": 0})

    info = json.dumps({"description": "Model-labelled, by yoloforge predict."})
    categories = json.dumps([{"id": number, "name": name} for name, number in ids.items()])
    with (
        (out / "annotations.json").open("w") as file,
        tempfile.TemporaryFile("w+", dir=out) as rest,
    ):
        file.write(f'{{"info": {info}, "categories": {categories}, "images": ')
        try:
            with json_list(file) as add_image, json_list(rest) as add_annotation:
                yield write
        finally:
            file.write(', "annotations": ')
            rest.seek(0)
            shutil.copyfileobj(rest, file)
            file.write("}\n")
