"""Detecting in image files, folders and videos, and drawing what is found."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from yoloforge import console
from yoloforge.data.images import IMAGE_SUFFIXES, read_image
from yoloforge.data.tree import walk
from yoloforge.deploy.detector import Detector
from yoloforge.drawing import class_colour, draw_boxes
from yoloforge.errors import DatasetError
from yoloforge.evaluation.detections import Detections

RESULTS_FILE = "detections.json"
VIDEO_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".webm"})


def find_media(sources: Sequence[Path], out: Path | None) -> dict[Path, Path]:
    """Each file to read, with a name of its own for its drawn copy. Nothing in `out` is read."""
    names: dict[Path, Path] = {}
    taken: set[Path] = set()
    for source in sources:
        if not source.exists():
            raise DatasetError(f"{source}: no such file or folder")
        root = source if source.is_dir() else source.parent
        if out and root.resolve().is_relative_to(out.resolve()):
            raise DatasetError(f"--out {out} holds {source}, which it could overwrite; use another")
        files = [source]
        if source.is_dir():
            files = [p for p in walk(source) if p.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES]
        if out and (in_out := {p for p in files if p.resolve().is_relative_to(out.resolve())}):
            _refuse_unless_ours(out)
            files = [path for path in files if path not in in_out]
        if not files:
            raise DatasetError(f"{source}: holds no images or videos")
        for path in files:
            name = path.relative_to(root).with_suffix(".mp4" if _is_video(path) else ".jpg")
            if name in taken:
                name = name.with_stem(f"{name.stem}.{len(names)}")
            taken.add(names.setdefault(path, name))
    if out and any((out / name).exists() for name in taken):
        _refuse_unless_ours(out)
    return names


def _refuse_unless_ours(out: Path) -> None:
    if not (out / RESULTS_FILE).exists():
        raise DatasetError(f"--out {out} has pictures that it could overwrite; use a new folder")


def predict_file(
    detector: Detector, path: Path, confidence: float | None, drawn: Path | None
) -> Iterator[dict[str, Any]]:
    """One result for an image, or one for each frame of a video."""
    if drawn:
        drawn.parent.mkdir(parents=True, exist_ok=True)
    if _is_video(path):
        yield from _predict_video(detector, path, confidence, drawn)
        return
    image = read_image(path)
    found = detector(image, confidence)
    if drawn:
        _draw(image, found, detector).save(drawn, quality=92)
    yield {"file": str(path), **_result(image, found)}


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def _predict_video(
    detector: Detector, path: Path, confidence: float | None, drawn: Path | None
) -> Iterator[dict[str, Any]]:
    with ExitStack() as stack:
        video, writer = cv2.VideoCapture(str(path.resolve())), None
        stack.callback(video.release)
        frames = console.track(_frames(video), path.name, int(video.get(cv2.CAP_PROP_FRAME_COUNT)))
        number = None
        for number, image in enumerate(frames):
            found = detector(image, confidence)
            if drawn and writer is None:
                codec, rate = cv2.VideoWriter.fourcc(*"mp4v"), video.get(cv2.CAP_PROP_FPS)
                writer = cv2.VideoWriter(str(drawn), codec, rate, image.size)
                stack.callback(writer.release)
            if writer is not None:
                writer.write(np.asarray(_draw(image, found, detector))[..., ::-1])
            yield {"file": str(path), "frame": number, **_result(image, found)}
        if number is None:
            raise DatasetError(f"{path}: corrupt, or not a video")


def _frames(video: cv2.VideoCapture) -> Iterator[Image.Image]:
    while (frame_bgr := video.read()[1]) is not None:
        yield Image.fromarray(frame_bgr[..., ::-1])


def _result(image: Image.Image, found: Detections) -> dict[str, Any]:
    detections = [{"label": label, "score": score, "box": box} for box, score, label in found]
    return {"width": image.width, "height": image.height, "detections": detections}


def _draw(image: Image.Image, found: Detections, detector: Detector) -> Image.Image:
    index_of = detector.card.classes.index
    marks = [
        (box, f"{name} {score:.2f}", class_colour(index_of(name))) for box, score, name in found
    ]
    return draw_boxes(image, reversed(marks))  # the surest on top
