"""An index of a dataset's files, which finds the image that a label means.

Paths in label files often point into the author's machine, so they are matched against the index
and never opened. Nothing outside the dataset's own folders is read.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePath, PureWindowsPath

from yoloforge.data.images import IMAGE_SUFFIXES
from yoloforge.data.splits import FILLER_WORDS, split_named
from yoloforge.errors import DatasetError

Parts = tuple[str, ...]

_PROJECT_OUTPUTS = {"build", "dvc_plots", "mlartifacts", "reports"}
"""A project may share a folder with its dataset, and must not train on its own plots."""


def walk(root: Path) -> Iterator[Path]:
    """Every file that is not hidden, in a fixed order. Follows links, but not in circles."""
    for folder, subfolders, names in os.walk(root, followlinks=True):
        here = Path(folder)
        if here.is_symlink() and any(here.samefile(parent) for parent in here.parents):
            subfolders.clear()
            continue
        if {"dvc.yaml", "params.yaml"} <= set(names):
            subfolders[:] = set(subfolders) - _PROJECT_OUTPUTS
        subfolders[:] = sorted(s for s in subfolders if not s.startswith((".", "__MACOSX")))
        yield from (here / name for name in sorted(names) if not name.startswith("."))


def written_parts(path: str) -> list[str]:
    """The parts of a path as a label file writes it, with either slash and in any letter case."""
    return [part.lower() for part in PureWindowsPath(path.strip()).parts if part != ".."]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DatasetError(f"{path}: not UTF-8 text; save it again as UTF-8") from None


class Folder:
    """`source` is the dataset's folder, or one label file in it. Images may lie elsewhere."""

    def __init__(self, source: Path, images: Path | None = None) -> None:
        for path in filter(None, (source, images)):
            if not path.exists():
                raise DatasetError(f"{path}: no such folder or file; check the dataset's path")
        self.source = source
        self.root = source if source.is_dir() else source.parent
        self.files = list(walk(self.root))
        self._image_root = images or self.root
        pool = walk(images) if images else self.files
        self.images = [path for path in pool if path.suffix.lower() in IMAGE_SUFFIXES]

        # Indexed so that a thousand clips, each with a frame 0001.jpg, are no slower than one.
        self._by_tail: dict[Parts, list[Path]] = defaultdict(list)
        self._by_stem_in: dict[tuple[str, str | None], list[Path]] = defaultdict(list)
        for image in self.images:
            folders = self._folders(image)
            for depth in range(len(folders) + 1):
                self._by_tail[image.name.lower(), *folders[:depth]].append(image)
            for name in {None, *folders}:
                self._by_stem_in[image.stem.lower(), name].append(image)
        self._folder_tails = {tail[1:] for tail in self._by_tail}
        self._image_folders = {name for tail in self._folder_tails for name in tail}

        names = {name for path in self.files for name in path.relative_to(self.root).parent.parts}
        names |= self._image_folders
        names |= {p.stem for p in self.with_suffix(".json", ".txt") if not self._with_stem(p.stem)}
        self._names_train = any(split_named(name, anywhere=True) == "train" for name in names)

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() in suffixes]

    def offered(self, *suffixes: str) -> list[Path]:
        """As `with_suffix`, but a label file that the user named is the only one on offer."""
        found = self.with_suffix(*suffixes)
        return found if self.source == self.root else [p for p in found if p == self.source]

    def relative(self, path: Path) -> PurePath:
        is_image = path.suffix.lower() in IMAGE_SUFFIXES
        return path.relative_to(self._image_root if is_image else self.root)

    def name(self, path: Path) -> str:
        return self.relative(path).as_posix()

    def split_named(self, name: str) -> str | None:
        """Beside something named for train, `test_v2` is a split. Alone, `test_tubes` is not."""
        return split_named(name, anywhere=self._names_train)

    def split(self, path: Path) -> str | None:
        """The split of the innermost folder that names one."""
        folders = reversed(self.relative(path).parent.parts)
        return next(filter(None, map(self.split_named, folders)), None)

    def image_named(self, written: str, label_file: Path, split: str | None) -> Path | None:
        """The image that `label_file` calls `written`: the one whose path ends most like it."""
        parts = tuple(reversed(written_parts(written)))
        for length in range(len(parts), 0, -1):
            if images := self._by_tail.get(parts[:length]):
                return self._nearest(images, label_file, split)
            if parts[1:length] in self._folder_tails:
                break  # its folder is here without it, so a namesake elsewhere is another image
        return None

    def image_of(self, label_file: Path) -> Path | None:
        """The image with its label file's stem, unless it is in another split or subfolder."""
        split, stem = self.split(label_file), label_file.stem
        own = self._image_folders.intersection(self._folders(label_file)) - FILLER_WORDS
        images = [
            image
            for image in min((self._with_stem(stem, name) for name in {None, *own}), key=len)
            if own.issubset(self._folders(image))
            and (split is None or self.split(image) in (split, None))
        ]
        return self._nearest(images, label_file, split)

    def _folders(self, path: Path) -> Parts:
        """Those above a file, innermost first."""
        return tuple(part.lower() for part in reversed(self.relative(path).parent.parts))

    def _with_stem(self, stem: str, folder: str | None = None) -> list[Path]:
        return self._by_stem_in.get((stem.lower(), folder), [])

    def _nearest(self, images: list[Path], label_file: Path, split: str | None) -> Path | None:
        if len(images) < 2:
            return next(iter(images), None)
        beside = set(self._folders(label_file))

        def distance(image: Path) -> tuple[bool, int]:
            return self.split(image) != split, len(beside ^ set(self._folders(image)))

        first, second, *_ = sorted(images, key=distance)
        if distance(first) == distance(second):
            raise DatasetError(
                f"{label_file}: could mean {self.name(first)} or {self.name(second)}; "
                "rename one, or name the right folder with --images (data.images)"
            )
        return first
