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
from yoloforge.data.source.files import Names, walk
from yoloforge.errors import DatasetError

Source = str | os.PathLike[str] | Image.Image | NDArray[np.uint8]
Sources = Source | Iterable[Source]
Given = Path | Image.Image | NDArray[np.uint8]

MANIFEST = ".yoloforge-drawn"
"""In a folder of drawn copies, it lists what was written there."""

_VIDEOS = {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"}
_VIDEOS |= {".ogv", ".ts", ".webm", ".wmv"}
_UNREAD = {".gif", ".heic", ".heif", ".jp2", ".jxl", ".pgm", ".ppm"}
"""Images that are reported as unreadable, and not passed over in silence."""
_LEAST_OF_LENGTH = 0.9
"""A video's stated length may hold frames that it does not show, or sound after the last."""


class Item(NamedTuple):
    source: Given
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
    """Nothing in `out` is read. A list is checked at once, and a folder read in its turn."""
    if isinstance(sources, str | os.PathLike | Image.Image | np.ndarray):
        sources = [sources]
    checked = (_outside(source, out) for source in sources)
    if not isinstance(sources, Sized):
        return _named(checked, out, is_alone=False)
    match listed := list(checked):
        case [Path() as path] if not path.exists():
            raise DatasetError(f"{path}: no such file or folder")
    return _named(listed, out, is_alone=len(listed) == 1)


def _outside(source: Source, out: Path | None) -> Given:
    if not isinstance(source, str | os.PathLike):
        return source
    if out and Path(source).resolve().is_relative_to(out.resolve()):
        raise DatasetError(f"{out} holds {source}, which it could overwrite; write elsewhere")
    return Path(source)


def _named(sources: Iterable[Given], out: Path | None, *, is_alone: bool) -> Iterator[Item]:
    names = Names()
    for number, source in enumerate(sources):
        if not isinstance(source, Path):
            yield Item(source, Path(f"image.{number:06}"))
        elif source.is_dir():
            home = "" if is_alone else names.unique(source.resolve().name.lstrip("."))
            yield from _in_folder(source, Path(home), out)
        else:
            yield Item(source, Path(names.unique(source.stem.lstrip("."))))


def _in_folder(root: Path, home: Path, out: Path | None) -> Iterator[Item]:
    """Drawn copies below it are passed over. With nothing to read, it is an item that fails."""
    item = None
    for folder, paths in groupby(filter(is_media, walk(root)), lambda path: path.parent):
        inner, names = folder.relative_to(root), Names()
        is_drawn = any((root / part / MANIFEST).exists() for part in [inner, *inner.parents][:-1])
        if not (is_drawn or (out and folder.resolve().is_relative_to(out.resolve()))):
            for path in paths:
                yield (item := Item(path, home / inner / names.unique(path.stem)))
    if item is None:
        yield Item(root, home)


def pictures_of(item: Item) -> Iterator[Picture]:
    source, name = item
    if not isinstance(source, Path):
        yield Picture(image=as_image(source), name=name, file=None)
    elif source.is_dir():
        raise DatasetError(f"{source}: holds no images or videos")
    elif source.suffix.lower() in _VIDEOS and source.is_file():
        yield from _frames(source, name)
    else:
        yield Picture(image=read_image(source), name=name, file=source)


def as_image(source: Source) -> Image.Image:
    if isinstance(source, Image.Image):
        return upright_rgb(source)
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.shape[2:] not in ((), (3,)) or source.ndim < 2:
            found = f"{source.dtype} {list(source.shape)}"
            raise ValueError(f"an array must be uint8 [height, width, 3] or grey, but is {found}")
        return upright_rgb(Image.fromarray(source))
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"an image is a path, a PIL image or an array, not {type(source).__name__}")
    if (path := Path(source)).suffix.lower() in _VIDEOS or path.is_dir():
        raise DatasetError(f"{path}: is not one image; use Detector.stream or Detector.save")
    return read_image(path)


def _frames(path: Path, name: Path) -> Iterator[Picture]:
    video = cv2.VideoCapture(os.fsencode(path.resolve()), cv2.CAP_FFMPEG)  # type: ignore[call-overload]
    rate, promised = video.get(cv2.CAP_PROP_FPS), int(video.get(cv2.CAP_PROP_FRAME_COUNT))
    shown_s = 0.0
    try:
        for frame in count():
            if (pixels_bgr := video.read()[1]) is None:
                break
            shown_s = video.get(cv2.CAP_PROP_POS_MSEC) / 1000
            image = Image.fromarray(cv2.cvtColor(pixels_bgr, cv2.COLOR_BGR2RGB))
            yield Picture(image=image, name=name, file=path, frame=frame, frames_per_second=rate)
    finally:
        video.release()
    if not frame:
        raise DatasetError(f"{path}: corrupt, or not a video that OpenCV decodes")
    # Where the rate varies, the stated number of frames is only the length times a mean rate.
    if max(frame, shown_s * rate + 1) < _LEAST_OF_LENGTH * promised:
        raise DatasetError(f"{path}: breaks off after {frame:,} of its {promised:,} frames")
