"""An index of a dataset's files, which finds the image that a label means.

Paths in label files often point into the author's machine, so they are matched against the index
and never opened. Nothing outside the dataset's own folders is read.
"""

import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Self

from yoloforge.config import DataParams
from yoloforge.data.images import IMAGE_SUFFIXES
from yoloforge.data.splits import FILLER_WORDS, split_named
from yoloforge.data.tree import File, Parts, files_in, folded, is_archive
from yoloforge.errors import DatasetError

_LABEL_FOLDERS = ("annotation", "annotations", "labels")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")
"""Label Studio puts this before the name of each file that is uploaded to it."""


def written_parts(path: str) -> list[str]:
    """The parts of a path as a label file writes it, with either slash and in any letter case."""
    return [part for part in re.split(r"[/\\]", folded(path.strip())) if part.strip(".")]


def stem_and_suffix(name: str) -> tuple[str, str]:
    """Only an image's suffix counts as one, so that `photo.v2` stays whole."""
    stem, dot, suffix = name.rpartition(".")
    return (stem, dot + suffix) if dot + suffix in IMAGE_SUFFIXES else (name, "")


class Folder:
    """`source` is the dataset's folder or archive, or one label file. Images may lie elsewhere."""

    def __init__(self, source: Path, images: Path | None = None) -> None:
        for path in filter(None, (source, images)):
            if not path.exists():
                raise DatasetError(f"{path}: no such folder or file; check the dataset's path")
        self.source = source
        self.is_whole = source.is_dir() or is_archive(source)
        root = source if self.is_whole else source.parent
        if not (self.is_whole or images) and root.name.lower() in _LABEL_FOLDERS:
            root = root.parent  # annotations/train.json has its images in a folder beside it
        self.files = files_in(root)
        self._named = None if self.is_whole else source.relative_to(root).as_posix()
        self.images = [f for f in (files_in(images) if images else self.files) if _is_image(f)]

        # Indexed so that a thousand clips, each with a frame 0001.jpg, are no slower than one.
        self._by_tail: dict[Parts, list[File]] = defaultdict(list)
        self._by_stem_in: dict[tuple[str, str], list[File]] = defaultdict(list)
        for image in self.images:
            for depth in range(len(image.folders) + 1):
                self._by_tail[image.stem, *image.folders[:depth]].append(image)
            for name in set(image.folders):
                self._by_stem_in[image.stem, name].append(image)
        paths = {image.folders for image in self.images}
        self._folder_tails = {path[:depth] for path in paths for depth in range(len(path) + 1)}
        self._image_folders = {name for path in paths for name in path}

        names = {name for file in self.files for name in file.folders} | self._image_folders
        lists = self.with_suffix(".csv", ".json", ".tsv", ".txt", ".xml")
        names |= {file.stem for file in lists if not self.has_image_for(file)}
        self._names_train = any(split_named(name, anywhere=True) == "train" for name in names)

    @classmethod
    def of(cls, data: DataParams) -> Self:
        return cls(Path(data.source), Path(data.images) if data.images else None)

    def with_suffix(self, *suffixes: str) -> list[File]:
        return [file for file in self.files if file.suffix in suffixes]

    def offered(self, *suffixes: str) -> list[File]:
        """As `with_suffix`, but a label file that the user named is the only one on offer."""
        return [file for file in self.with_suffix(*suffixes) if self._named in (None, file.name)]

    def split_named(self, name: str) -> str | None:
        """Beside something named for train, `test_v2` is a split. Alone, `test_tubes` is not."""
        return split_named(name, anywhere=self._names_train)

    def split(self, file: File) -> str | None:
        """The split of the innermost folder that names one."""
        return next(filter(None, map(self.split_named, file.folders)), None)

    def split_of_list(self, file: File) -> str | None:
        """Of a file that labels many images, and may itself be named for a split."""
        return self.split_named(file.stem) or self.split(file)

    def has_image_for(self, label_file: File) -> bool:
        return (self._name_meant(label_file.stem)[0],) in self._by_tail

    def image_named(self, written: str, label_file: File, split: str | None) -> File | None:
        """The image that `label_file` calls `written`: the one whose path ends most like it."""
        name, *folders = reversed(written_parts(written) or [""])
        stem, suffix = self._name_meant(name)
        for depth in range(len(folders), -1, -1):
            tail = tuple(folders[:depth])
            found = self._by_tail.get((stem, *tail), [])
            if images := [image for image in found if suffix in ("", image.suffix)]:
                return self._nearest(images, label_file, split)
            if tail in self._folder_tails:
                break  # its folder is here without it, so a namesake elsewhere is another image
        return None

    def image_of(self, label_file: File, written: str = "") -> File | None:
        """The image with its label file's stem, unless it is in another split or subfolder.

        The name `written` in the file goes stale when images are renamed, so it comes second.
        """
        split, (stem, suffix) = self.split(label_file), self._name_meant(label_file.stem)
        own = self._image_folders.intersection(label_file.folders) - FILLER_WORDS
        pools = [
            self._by_tail.get((stem,), []),
            *(self._by_stem_in.get((stem, name), []) for name in own),
        ]
        images = [
            image
            for image in min(pools, key=len)
            if own.issubset(image.folders) and (not split or self.split(image) in (split, None))
        ]
        suffix = suffix or stem_and_suffix(folded(written.strip()))[1]
        images = [image for image in images if image.suffix == suffix] or images
        found = self._nearest(images, label_file, split)
        return found or (self.image_named(written, label_file, split) if written else None)

    def _name_meant(self, name: str) -> tuple[str, str]:
        if _UPLOAD_PREFIX.match(name) and not self._has_uploads:
            name = _UPLOAD_PREFIX.sub("", name)
        return stem_and_suffix(name)

    @cached_property
    def _has_uploads(self) -> bool:
        return any(_UPLOAD_PREFIX.match(image.stem) for image in self.images)

    def _nearest(self, images: list[File], label_file: File, split: str | None) -> File | None:
        if len(images) < 2:
            return next(iter(images), None)

        def distance(image: File) -> tuple[bool, int, bool]:
            apart = len(set(label_file.folders) ^ set(image.folders))
            return self.split(image) != split, apart, "image" not in "".join(image.folders)

        first, second, *_ = sorted(images, key=distance)
        if distance(first) == distance(second):
            raise DatasetError(
                f"{label_file}: could mean {first.name} or {second.name}; "
                "rename one, or name the right folder with --images (data.images)"
            )
        return first


def _is_image(file: File) -> bool:
    return file.suffix in IMAGE_SUFFIXES
