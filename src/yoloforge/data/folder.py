"""An index of a dataset's files, which finds the image that a label means.

Paths in label files often point into the author's machine, so they are matched against the index
and never opened. Nothing outside the dataset's own folders is read.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path, PurePath, PureWindowsPath

from yoloforge.data.images import IMAGE_SUFFIXES
from yoloforge.data.splits import split_of_folder
from yoloforge.errors import DatasetError


def walk(root: Path) -> Iterator[Path]:
    """Every file that is not hidden, in a fixed order. Follows links, but not in circles."""
    for folder, subfolders, names in os.walk(root, followlinks=True):
        here = Path(folder)
        if here.is_symlink() and any(here.samefile(parent) for parent in here.parents):
            subfolders.clear()
            continue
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
        self._by_stem = defaultdict(list)
        for image in self.images:
            self._by_stem[image.stem.lower()].append(image)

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

    def split(self, path: Path) -> str | None:
        return split_of_folder(self.relative(path).parent)

    def image_named(self, written: str, label_file: Path, split: str | None) -> Path | None:
        """The image that `label_file` calls `written`."""
        parts = written_parts(written)[::-1] or [""]

        def agreement(image: Path) -> int:
            pairs = zip(parts, reversed(written_parts(str(image))), strict=False)
            return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

        scores = {image: agreement(image) for image in self._with_stem(PurePath(parts[0]).stem)}
        best = max(scores.values(), default=0)
        return self._nearest([i for i in scores if scores[i] == best > 0], label_file, split)

    def image_of(self, label_file: Path) -> Path | None:
        """The image that has the same stem as its own label file, and is in no other split."""
        split = self.split(label_file)
        images = self._with_stem(label_file.stem)
        images = [i for i in images if split is None or self.split(i) in (split, None)]
        return self._nearest(images, label_file, split)

    def _with_stem(self, stem: str) -> list[Path]:
        return self._by_stem.get(stem.lower(), [])

    def _nearest(self, images: list[Path], label_file: Path, split: str | None) -> Path | None:
        if len(images) < 2:
            return next(iter(images), None)
        beside = set(self.relative(label_file).parent.parts)

        def distance(image: Path) -> tuple[bool, int]:
            return self.split(image) != split, len(beside ^ set(self.relative(image).parent.parts))

        first, second, *_ = sorted(images, key=distance)
        if distance(first) == distance(second):
            raise DatasetError(
                f"{label_file}: could mean {self.name(first)} or {self.name(second)}; "
                "rename one, or name the right folder with --images (data.images)"
            )
        return first
