"""Writers of predictions as they come: as drawn copies, or as a model-labelled dataset."""

import json
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, count
from pathlib import Path

import cv2
import numpy as np

from yoloforge.data.label_export import LabelFormat, write_yolo_yaml, yolo_row
from yoloforge.data.source.files import walk
from yoloforge.errors import DatasetError
from yoloforge.inference.predictions import Prediction
from yoloforge.inference.sources import MANIFEST, is_media
from yoloforge.utils.files import json_list

RESULTS_FILE = "detections.json"

Write = Callable[[Prediction], object]


def write_predictions(
    predictions: Iterator[Prediction], out: Path, labels: LabelFormat | None, classes: Sequence[str]
) -> Generator[Prediction, None, None]:
    """Write each prediction to `out`, and then yield it.

    Nothing is touched before there is one. Files are written in place, so that hours of work
    survive an interruption. Drawn copies replace earlier ones. Labels never do, since someone may
    have corrected them.
    """
    if labels not in (None, "coco", "yolo"):
        raise ValueError(f"labels is {labels!r}, but should be 'coco', 'yolo' or None")
    if out.is_file() or (labels and out.exists() and any(out.iterdir())):
        raise DatasetError(f"{out} is not an empty folder; give a new one")
    if out.exists() and not (out / MANIFEST).exists():
        for path in walk(out):
            if is_media(path) or path.name == RESULTS_FILE:
                raise DatasetError(f"{out} has files that it could overwrite; give a new folder")
    first = next(predictions, None)
    if first is None:
        return
    out.mkdir(parents=True, exist_ok=True)
    writer = {None: _drawing_writer, "coco": _coco_writer, "yolo": _yolo_writer}[labels]
    with writer(out, classes) as write:
        for prediction in chain([first], predictions):
            write(prediction)
            yield prediction


def _path_in(folder: Path, name: str) -> Path:
    """Return the path of a file in a folder, once all the folders above it exist."""
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def _drawing_writer(out: Path, _classes: Sequence[str]) -> Iterator[Write]:
    """Yield a function that writes a drawn copy, and adds to detections.json."""
    video = cv2.VideoWriter()

    def claim(name: str) -> Path:
        """Enter a new file in the manifest, and return its path."""
        if (out / name).exists():
            raise DatasetError(f"{out / name} is not ours to overwrite; give a new folder")
        print(json.dumps(name), file=manifest, flush=True)
        return _path_in(out, name)

    def write(prediction: Prediction) -> None:
        if prediction.frame is None:
            prediction.drawn().save(claim(f"{prediction.name}.jpg"), quality=92)
        else:
            if prediction.frame == 0:
                _start_video(video, claim(f"{prediction.name}.mp4"), prediction)
            video.write(cv2.cvtColor(np.asarray(prediction.drawn()), cv2.COLOR_RGB2BGR))
        add(prediction.as_json())

    with (out / MANIFEST).open("a+") as manifest, ExitStack() as stack:
        manifest.seek(0)
        for earlier in (out / json.loads(line) for line in manifest):
            if earlier.resolve().is_relative_to(out.resolve()):
                earlier.unlink(missing_ok=True)
        manifest.truncate(0)
        stack.callback(video.release)
        results_file = stack.enter_context(claim(RESULTS_FILE).open("w"))
        add = stack.enter_context(json_list(results_file))
        yield write


def _start_video(video: cv2.VideoWriter, path: Path, first: Prediction) -> None:
    """Start a video with the size and frame rate of its first frame, and end any earlier one."""
    codec = cv2.VideoWriter.fourcc(*"mp4v")
    fps = round(first.frames_per_second or 25, 2)
    if not video.open(str(path), cv2.CAP_FFMPEG, codec, fps, first.image.size):
        raise DatasetError(f"{path}: OpenCV cannot write it, at {fps:g} frames a second")


def _keep_image(prediction: Prediction, out: Path) -> str:
    """Copy a prediction's image to images/, and return its name there."""
    if prediction.file and prediction.frame is None:
        name = f"{prediction.name}{prediction.file.suffix or '.jpg'}"
        shutil.copyfile(prediction.file, _path_in(out / "images", name))
    else:
        frame = "" if prediction.frame is None else f".frame{prediction.frame:06}"
        name = f"{prediction.name}{frame}.jpg"
        prediction.image.save(_path_in(out / "images", name), quality=95)
    return name


@contextmanager
def _yolo_writer(out: Path, classes: Sequence[str]) -> Iterator[Write]:
    """Yield a function that adds an image and its labels to a YOLO dataset."""

    def write(prediction: Prediction) -> None:
        detections = prediction.detections
        pairs = zip(detections.classes.tolist(), detections, strict=True)
        rows = [yolo_row(number, box, prediction.image.size) for number, (box, _, _) in pairs]
        path = _path_in(out / "labels", _keep_image(prediction, out)).with_suffix(".txt")
        path.write_text("".join(rows))

    write_yolo_yaml(out, {"train": "images"}, classes, note="Model-labelled, by yoloforge predict.")
    yield write


@contextmanager
def _coco_writer(out: Path, classes: Sequence[str]) -> Iterator[Write]:
    """Yield a function that adds an image and its labels to a COCO dataset.

    The annotations wait in a second file until the last image is written.
    """
    class_ids = {name: number for number, name in enumerate(classes, 1)}
    image_ids = count(1)
    annotation_ids = count(1)

    def write(prediction: Prediction) -> None:
        image_id = next(image_ids)
        name = _keep_image(prediction, out)
        width, height = prediction.image.size
        add_image({"id": image_id, "file_name": name, "width": width, "height": height})
        for entry in prediction.detections.as_coco(image_id, class_ids):
            area = round(entry["bbox"][2] * entry["bbox"][3], 2)
            add_annotation({"id": next(annotation_ids), **entry, "area": area, "iscrowd": 0})

    info = json.dumps({"description": "Model-labelled, by yoloforge predict."})
    categories = json.dumps([{"id": number, "name": name} for name, number in class_ids.items()])
    with (
        (out / "annotations.json").open("w") as file,
        tempfile.TemporaryFile("w+", dir=out) as annotations,
    ):
        file.write(f'{{"info": {info}, "categories": {categories}, "images": ')
        try:
            with json_list(file) as add_image, json_list(annotations) as add_annotation:
                yield write
        finally:
            file.write(', "annotations": ')
            annotations.seek(0)
            shutil.copyfileobj(annotations, file)
            file.write("}\n")
