"""An index of a dataset's files, which finds the image that a label means.

Paths in label files often point into the author's machine, so they are matched against the index
and never opened. Nothing outside the dataset's own folders is read.
"""

import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Self
from urllib.parse import unquote

from yoloforge.config.schema import DataParams
from yoloforge.data.images import IMAGE_SUFFIXES
from yoloforge.data.source.files import File, Parts, casefolded, files_in, is_archive
from yoloforge.data.source.split_names import FILLER_WORDS, split_named, split_of_folders
from yoloforge.errors import DatasetError

_LABEL_FOLDERS = ("annotation", "annotations", "cfg", "config", "configs", "labels")
_IMAGE_FOLDERS = {"image", "images", "img", "imgs", "jpegimages"}
_UPLOAD = re.compile(r"(?!(?:19|20)\d\d[01]\d[0-3]\d|0000)[0-9a-f]{8}(?:-|__)(.+)")
"""Label Studio puts a random prefix before the name of each upload. A date or a count is none."""


def written_parts(path: str) -> list[str]:
    """Return the `casefolded` parts of a path that a label file wrote with either slash."""
    return [part for part in re.split(r"[/\\]", casefolded(path.strip())) if part.strip(".")]


def stem_and_suffix(name: str) -> tuple[str, str]:
    """Split an image's suffix off a name. No other counts, so `photo.v2` stays whole."""
    stem, dot, suffix = name.rpartition(".")
    return (stem, dot + suffix) if dot + suffix in IMAGE_SUFFIXES else (name, "")


def root_of(source: Path, images: Path | None) -> Path:
    """Return the folder or archive that is searched for a dataset's files, besides `images`."""
    if source.is_dir() or is_archive(source):
        return source
    has_images_beside = not images and source.parent.name.lower() in _LABEL_FOLDERS
    return source.parent.parent if has_images_beside else source.parent


class SourceIndex:
    """A dataset's files, with its images indexed by name and folder.

    `source` is the dataset's folder or archive, or one label file. `images` is where the images
    lie, if that is elsewhere.
    """

    def __init__(self, source: Path, images: Path | None = None) -> None:
        for path in filter(None, (source, images)):
            if not path.exists():
                raise DatasetError(f"{path}: no such folder or file; check the dataset's path")
        self.path = source
        self.is_whole = source.is_dir() or is_archive(source)
        """Whether the source is a whole folder or archive, and not one label file."""
        root = root_of(source, images)
        self.files = [file for file in files_in(root) if not _is_a_runs_output(file)]
        self._named = None if self.is_whole else source.relative_to(root).as_posix()
        self.images = [f for f in (files_in(images) if images else self.files) if _is_image(f)]

        # These keep look-ups fast among a thousand clips that each have a frame 0001.jpg.
        self._by_tail: dict[Parts, list[File]] = defaultdict(list)
        self._by_stem_in: dict[tuple[str, str], list[File]] = defaultdict(list)
        for image in self.images:
            for depth in range(len(image.folders) + 1):
                self._by_tail[image.stem, *image.folders[:depth]].append(image)
            for name in set(image.folders):
                self._by_stem_in[image.stem, name].append(image)
        paths = {image.folders for image in self.images}
        self._folder_tails = {path[:depth] for path in paths for depth in range(len(path) + 1)}
        self._image_folders = {name for path in paths for name in path} - set(FILLER_WORDS)

        names = {name for file in self.files + self.images for name in file.folders}
        lists = self.with_suffix(".csv", ".json", ".tsv", ".txt", ".xml")
        names |= {file.stem for file in lists if not self.has_image_for(file)}
        self._names_train = any(split_named(name, anywhere=True) == "train" for name in names)

    @classmethod
    def of(cls, data: DataParams) -> Self:
        return cls(Path(data.source), Path(data.images) if data.images else None)

    def with_suffix(self, *suffixes: str) -> list[File]:
        return [file for file in self.files if file.suffix in suffixes]

    def offered(self, *suffixes: str) -> list[File]:
        """Return the files with these suffixes, or only the label file that the user named."""
        return [file for file in self.with_suffix(*suffixes) if self._named in (None, file.name)]

    def split_named(self, name: str) -> str | None:
        """Return the split that a name stands for in this dataset, if any.

        Beside something named for train, `test_v2` is a split. Alone, `test_tubes` is not.
        """
        return split_named(name, anywhere=self._names_train)

    def split(self, file: File) -> str | None:
        """Return the split that a file's folders are named for, if any."""
        return split_of_folders(file.folders, anywhere=self._names_train)

    def split_of_list(self, file: File) -> str | None:
        """Return the split of a file that labels many images, by its name or else its folders."""
        return self.split_named(file.stem) or self.split(file)

    def has_image_for(self, label_file: File) -> bool:
        return (self._name_meant(label_file.stem)[0],) in self._by_tail

    def image_named(self, written: str, label_file: File, split: str | None) -> File | None:
        """Return the image whose path ends most like the one `written` in `label_file`."""
        name, *folders = reversed(written_parts(written) or [""])
        stem, suffix = self._name_meant(name)
        for depth in range(len(folders), 0, -1):
            tail = tuple(folders[:depth])
            if images := _with_suffix(self._by_tail.get((stem, *tail), []), suffix):
                return self._nearest(images, label_file, split)
            if tail in self._folder_tails:
                return None  # its folder is here without it, so a namesake is another image
        images = _with_suffix(self._namesakes(stem, label_file, split), suffix)
        return self._nearest(images, label_file, split)

    def image_of(self, label_file: File, written: str = "") -> File | None:
        """Return the image that has its label file's stem, or else the name `written` in it.

        The written name comes second because it goes stale when images are renamed.
        """
        split = self.split(label_file)
        stem, suffix = self._name_meant(label_file.stem)
        images = self._namesakes(stem, label_file, split)
        suffix = suffix or stem_and_suffix(casefolded(written.strip()))[1]
        found = self._nearest(_with_suffix(images, suffix) or images, label_file, split)
        return found or (self.image_named(written, label_file, split) if written else None)

    def _namesakes(self, stem: str, label_file: File, split: str | None) -> list[File]:
        """Return the images with this stem that the label file could mean.

        Where its subfolder or split has images of its own, no others can be meant.
        """
        shared_folders = self._image_folders.intersection(label_file.folders)
        pools = [self._by_stem_in.get((stem, name), []) for name in shared_folders]
        return [
            image
            for image in min(pools, key=len, default=self._by_tail.get((stem,), []))
            if shared_folders.issubset(image.folders)
            and (split not in self._splits_with_images or self.split(image) in (split, None))
        ]

    @cached_property
    def _splits_with_images(self) -> set[str]:
        return set(filter(None, map(self.split, self.images)))

    def _name_meant(self, name: str) -> tuple[str, str]:
        """Return a name's stem and suffix, undoing what a Label Studio upload did to the stem."""
        stem, suffix = stem_and_suffix(name)
        if (stem,) not in self._by_tail and (upload := _UPLOAD.fullmatch(stem)):
            stem = self._by_upload_name.get(_as_uploaded(upload[1]), stem)
        return stem, suffix

    @cached_property
    def _by_upload_name(self) -> dict[str, str]:
        stems = defaultdict(set)
        for image in self.images:
            stems[_as_uploaded(image.stem)].add(image.stem)
        return {name: min(alike) for name, alike in stems.items() if len(alike) == 1}

    def _nearest(self, images: list[File], label_file: File, split: str | None) -> File | None:
        """Return the image whose split and folders best match the label file's. Raise on a tie."""
        if len(images) < 2:
            return next(iter(images), None)

        def distance(image: File) -> tuple[bool, int, bool]:
            apart = len({*label_file.stem.split("_"), *label_file.folders} ^ set(image.folders))
            return self.split(image) != split, apart, _IMAGE_FOLDERS.isdisjoint(image.folders)

        first, second, *_ = sorted(images, key=distance)
        if distance(first) == distance(second):
            raise DatasetError(
                f"{label_file}: could mean {first.name} or {second.name}; "
                "rename one, or name the right folder with --images (data.images)"
            )
        return first


def _with_suffix(images: list[File], suffix: str) -> list[File]:
    return [image for image in images if suffix in ("", image.suffix)]


def _as_uploaded(stem: str) -> str:
    """Return a stem as Label Studio rewrites it on upload."""
    return re.sub(r"[^-\w.]", "", unquote(stem).replace(" ", "_"))


def _is_a_runs_output(file: File) -> bool:
    """Return whether a file is a plot or prediction that another trainer left in runs/detect/."""
    return "runs" in file.folders and not {"detect", "segment"}.isdisjoint(file.folders)


def _is_image(file: File) -> bool:
    return file.suffix in IMAGE_SUFFIXES
