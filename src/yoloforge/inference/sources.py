"""Files, folders, videos and images in memory, as one stream of images."""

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
_Resolved = Path | Image.Image | NDArray[np.uint8]

MANIFEST = ".yoloforge-drawn"
"""The file that marks a folder of drawn copies, and lists what was written there."""

_VIDEO_SUFFIXES = {
    *(".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4"),
    *(".mpeg", ".mpg", ".mts", ".ogv", ".ts", ".webm", ".wmv"),
}
_UNREAD_SUFFIXES = {".gif", ".heic", ".heif", ".jp2", ".jxl", ".pgm", ".ppm"}
"""Kinds of image that are reported as unreadable, and not passed over in silence."""
_LEAST_OF_LENGTH = 0.9
"""The share of its stated length that a whole video must reach.

That length may hold frames that are not shown, or sound after the last one.
"""


class SourceItem(NamedTuple):
    """One image or video to read, or a folder that holds none."""

    source: _Resolved
    name: Path
    """The name for its outputs: relative, without a suffix, and unlike any other."""


@dataclass(frozen=True, kw_only=True)
class SourceImage:
    """A decoded image or video frame, and where it came from."""

    image: Image.Image
    """The image as displayed, in RGB."""
    name: Path
    file: Path | None
    frame: int | None = None
    """The frame's number in its video, from 0."""
    frames_per_second: float | None = None


def is_media(path: Path) -> bool:
    """Return whether a path has the suffix of an image or a video."""
    return path.suffix.lower() in IMAGE_SUFFIXES | _VIDEO_SUFFIXES | _UNREAD_SUFFIXES


def items_in(sources: Sources, out: Path | None = None) -> Iterator[SourceItem]:
    """Yield each image and video of the sources, with a name for its outputs.

    Nothing in `out` is read. A list is checked at once, and a folder is listed in its turn.
    """
    if isinstance(sources, str | os.PathLike | Image.Image | np.ndarray):
        sources = [sources]
    checked = (_outside(source, out) for source in sources)
    if not isinstance(sources, Sized):
        return _named(checked, out, is_alone=False)
    listed = list(checked)
    is_alone = len(listed) == 1
    if is_alone and isinstance(listed[0], Path) and not listed[0].exists():
        raise DatasetError(f"{listed[0]}: no such file or folder")
    return _named(listed, out, is_alone=is_alone)


def _outside(source: Source, out: Path | None) -> _Resolved:
    """Return a source, as a `Path` if it names one, and raise if that lies in `out`."""
    if not isinstance(source, str | os.PathLike):
        return source
    if out and Path(source).resolve().is_relative_to(out.resolve()):
        raise DatasetError(f"{out} holds {source}, which it could overwrite; write elsewhere")
    return Path(source)


def _named(
    sources: Iterable[_Resolved], out: Path | None, *, is_alone: bool
) -> Iterator[SourceItem]:
    names = Names()
    for number, source in enumerate(sources):
        if not isinstance(source, Path):
            yield SourceItem(source, Path(f"image.{number:06}"))
        elif source.is_dir():
            prefix = "" if is_alone else names.unique(source.resolve().name.lstrip("."))
            yield from _in_folder(source, Path(prefix), out)
        else:
            yield SourceItem(source, Path(names.unique(source.stem.lstrip("."))))


def _in_folder(root: Path, prefix: Path, out: Path | None) -> Iterator[SourceItem]:
    """Yield the images and videos below a folder, passing over folders of drawn copies.

    A folder with none is itself yielded, so that reading it reports the fault.
    """
    item = None
    for folder, paths in groupby(filter(is_media, walk(root)), lambda path: path.parent):
        inner = folder.relative_to(root)
        names = Names()
        is_drawn = any((root / part / MANIFEST).exists() for part in [inner, *inner.parents][:-1])
        if not (is_drawn or (out and folder.resolve().is_relative_to(out.resolve()))):
            for path in paths:
                item = SourceItem(path, prefix / inner / names.unique(path.stem))
                yield item
    if item is None:
        yield SourceItem(root, prefix)


def images_of(item: SourceItem) -> Iterator[SourceImage]:
    """Yield an item's one image, or each frame of its video."""
    source, name = item
    if not isinstance(source, Path):
        yield SourceImage(image=as_image(source), name=name, file=None)
    elif source.is_dir():
        raise DatasetError(f"{source}: holds no images or videos")
    elif source.suffix.lower() in _VIDEO_SUFFIXES and source.is_file():
        yield from _frames(source, name)
    else:
        yield SourceImage(image=read_image(source), name=name, file=source)


def as_image(source: Source) -> Image.Image:
    """Return a path, a PIL image or an array as an upright RGB image."""
    if isinstance(source, Image.Image):
        return upright_rgb(source)
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.shape[2:] not in ((), (3,)) or source.ndim < 2:
            given = f"{source.dtype} {list(source.shape)}"
            raise ValueError(f"an array must be uint8 [height, width, 3] or grey, but is {given}")
        return upright_rgb(Image.fromarray(source))
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"an image is a path, a PIL image or an array, not {type(source).__name__}")
    path = Path(source)
    if path.suffix.lower() in _VIDEO_SUFFIXES or path.is_dir():
        raise DatasetError(f"{path}: is not one image; use Detector.stream or Detector.save")
    return read_image(path)


def _frames(path: Path, name: Path) -> Iterator[SourceImage]:
    video = cv2.VideoCapture(os.fsencode(path.resolve()), cv2.CAP_FFMPEG)  # type: ignore[call-overload]
    fps = video.get(cv2.CAP_PROP_FPS)
    stated_frames = int(video.get(cv2.CAP_PROP_FRAME_COUNT))
    shown_s = 0.0
    try:
        for frame in count():
            _, pixels_bgr = video.read()
            if pixels_bgr is None:
                break
            shown_s = video.get(cv2.CAP_PROP_POS_MSEC) / 1000
            image = Image.fromarray(cv2.cvtColor(pixels_bgr, cv2.COLOR_BGR2RGB))
            yield SourceImage(image=image, name=name, file=path, frame=frame, frames_per_second=fps)
    finally:
        video.release()
    if not frame:
        raise DatasetError(f"{path}: corrupt, or not a video that OpenCV decodes")
    # Where the frame rate varies, the stated count is only the length times the mean frame rate.
    if max(frame, shown_s * fps + 1) < _LEAST_OF_LENGTH * stated_frames:
        raise DatasetError(f"{path}: breaks off after {frame:,} of its {stated_frames:,} frames")
