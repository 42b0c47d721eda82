"""Files, folders, videos and images in memory, as a stream of pictures."""

import os
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from itertools import count, groupby
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from yoloforge.data.images import IMAGE_SUFFIXES, read_image, upright_rgb
from yoloforge.data.tree import Names, walk
from yoloforge.errors import DatasetError

Source = str | os.PathLike[str] | Image.Image | NDArray[np.uint8]
Sources = Source | Iterable[Source]

_COUNTED_VIDEOS = {".avi", ".m4v", ".mov", ".mp4"}
"""These say how many frames they have. For the others, OpenCV guesses."""
_VIDEOS = _COUNTED_VIDEOS | {".mkv", ".mpeg", ".mpg", ".webm", ".wmv"}
_UNREAD = {".gif", ".heic", ".heif"}
"""Images that are reported as unreadable, and not passed over in silence."""
_LEAST_OF_FRAMES = 0.9
"""A video that was trimmed without being encoded again counts a few that it does not show."""

# They would print their own lines on a bad file, and without its name.
os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)


class Item(NamedTuple):
    source: Path | Image.Image | NDArray[np.uint8]
    name: Path
    """For what is written of it: relative, without a suffix, and unlike any other."""


@dataclass(frozen=True, kw_only=True)
class Picture:
    image: Image.Image
    """As displayed, in RGB."""
    name: Path
    file: Path | None
    frame: int | None = None
    """Its number in a video, from 0."""
    frames_per_second: float | None = None


def is_media(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES | _VIDEOS | _UNREAD


def items_in(sources: Sources, out: Path | None = None) -> Iterator[Item]:
    """Nothing in `out` is read. A folder is listed only as its turn comes."""
    if isinstance(sources, str | os.PathLike | Image.Image | np.ndarray):
        sources = [sources]
    is_alone, names = isinstance(sources, Sized) and len(sources) == 1, Names()
    for number, source in enumerate(sources):
        if not isinstance(source, str | os.PathLike):
            yield Item(source, Path(f"image.{number:06}"))
        elif not (path := Path(source)).exists():
            raise DatasetError(f"{path}: no such file or folder")
        elif out and path.resolve().is_relative_to(out.resolve()):
            raise DatasetError(f"{out} holds {path}, which it could overwrite; write elsewhere")
        elif path.is_dir():
            home = Path("" if is_alone else names.unique(path.resolve().name))
            yield from _in_folder(path, home, out and out.resolve())
        else:
            yield Item(path, Path(names.unique(path.stem)))


def _in_folder(root: Path, home: Path, out: Path | None) -> Iterator[Item]:
    item = None
    for folder, paths in groupby(filter(is_media, walk(root)), lambda path: path.parent):
        if not (out and folder.resolve().is_relative_to(out)):
            names = Names()
            for path in paths:
                yield (
                    item := Item(path, home / folder.relative_to(root) / names.unique(path.stem))
                )
    if item is None:
        raise DatasetError(f"{root}: holds no images or videos")


def pictures_of(item: Item) -> Iterator[Picture]:
    source, name = item
    if not isinstance(source, Path):
        yield Picture(image=as_image(source), name=name, file=None)
    elif source.suffix.lower() in _VIDEOS:
        yield from _frames(source, name)
    else:
        yield Picture(image=read_image(source), name=name, file=source)


def as_image(source: Source) -> Image.Image:
    if isinstance(source, Image.Image):
        return upright_rgb(source)
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.shape[2:] != (3,) or not source.size:
            found = f"{source.dtype} {list(source.shape)}"
            raise ValueError(f"an array must be uint8 [height, width, 3], but is {found}")
        return Image.fromarray(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"an image is a path, a PIL image or an array, not {type(source).__name__}")
    if (path := Path(source)).suffix.lower() in _VIDEOS or path.is_dir():
        raise DatasetError(f"{path}: is not one image; use Detector.stream or Detector.save")
    return read_image(path)


def _frames(path: Path, name: Path) -> Iterator[Picture]:
    video = cv2.VideoCapture(os.fsencode(path.resolve()), cv2.CAP_FFMPEG)  # type: ignore[call-overload]
    rate, promised = video.get(cv2.CAP_PROP_FPS), int(video.get(cv2.CAP_PROP_FRAME_COUNT))
    try:
        for frame in count():
            if (pixels_bgr := video.read()[1]) is None:
                break
            image = Image.fromarray(cv2.cvtColor(pixels_bgr, cv2.COLOR_BGR2RGB))
            yield Picture(image=image, name=name, file=path, frame=frame, frames_per_second=rate)
    finally:
        video.release()
    if not frame:
        raise DatasetError(f"{path}: corrupt, or not a video that OpenCV decodes")
    if path.suffix.lower() in _COUNTED_VIDEOS and frame < _LEAST_OF_FRAMES * promised:
        raise DatasetError(f"{path}: breaks off after {frame:,} of its {promised:,} frames")
