"""The files under a folder, or in a zip archive, which is read in place and never unpacked."""

import json
import os
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

from yoloforge.errors import DatasetError

Parts = tuple[str, ...]

_HIDDEN = (".", "__MACOSX")
_PROJECT_OUTPUTS = {"build", "dvc_plots", "mlartifacts", "reports"}
"""A project may share a folder with its dataset, and must not train on its own plots."""
_ONE_LINE_END = bytes.maketrans(b"\r", b"\n")
_MAX_EXPANSION, _HARMLESS_BYTES = 100, 2**28
_ZIP_ERRORS = (BadZipFile, EOFError, NotImplementedError, RuntimeError, ValueError, zlib.error)


class File(NamedTuple):
    """One file of a dataset, on the disk or in an archive.

    Its paths are plain strings, since pathlib would take longer than decoding the image.
    """

    name: str
    """The path relative to the dataset, with slashes."""
    path: str
    """The path on the disk, or in the archive."""
    archive: str | None
    stem: str
    """The name without its folders and suffix, `casefolded`."""
    suffix: str
    """The suffix with its dot, `casefolded`."""
    folders: Parts
    """The names of the folders that hold it, innermost first and `casefolded`."""

    def __str__(self) -> str:
        return f"{self.archive}/{self.path}" if self.archive else self.path

    def read(self, max_bytes: int = -1) -> bytes:
        if not self.archive:
            with open(self.path, "rb") as file:  # noqa: PTH123
                return file.read(max_bytes)
        try:
            with _open_archive(self.archive).open(self.path) as member:
                return member.read(max_bytes)
        except _ZIP_ERRORS as error:
            raise DatasetError(f"{self}: {error}; unpack the archive, or fetch it again") from None

    def text(self) -> str:
        return as_text(self.read(), self)

    def sniff(self, max_bytes: int = -1) -> str:
        """Return the file's ASCII characters in lower case, whatever its encoding.

        That is enough to tell its format.
        """
        return (
            self.read(max_bytes).translate(_ONE_LINE_END, b"\0").decode("ascii", "ignore").lower()
        )


def as_text(content: bytes, place: object) -> str:
    """Decode UTF-8, or the encoding that a byte-order mark gives. An error names `place`."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise DatasetError(f"{place}: not UTF-8 text; save it again as UTF-8") from None


def casefolded(name: str) -> str:
    """Return a file's name in lower case, with its spaces and accents written in one way."""
    return unicodedata.normalize("NFC", name).replace("\xa0", " ").lower()


class Names:
    """A source of file names that no file system takes for one another."""

    def __init__(self) -> None:
        self._times: Counter[str] = Counter()

    def unique(self, name: str) -> str:
        """Return the name, with a number after it if it was handed out before."""
        key = casefolded(name)
        self._times[key] += 1
        return name if self._times[key] == 1 else self.unique(f"{name}_{self._times[key]}")


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def files_in(root: Path) -> list[File]:
    """Return every file of a folder or archive that is not hidden, in a fixed order."""
    if is_archive(root):
        return [_make_file(name, member, str(root)) for name, member in _members(root)]
    files = []
    for folder, names in _folders(root):
        prefix = "".join(f"{part}/" for part in folder.relative_to(root).parts)
        files += [_make_file(prefix + name, f"{folder}/{name}", None) for name in names]
    return files


def walk(root: Path) -> Iterator[Path]:
    """Yield the path of every file under a folder that is not hidden, in a fixed order."""
    return (folder / name for folder, names in _folders(root) for name in names)


def _folders(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder with its files' names, following links except those that loop."""

    def refuse(error: OSError) -> None:
        raise error

    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        if here.is_symlink() and any(here.samefile(parent) for parent in here.parents):
            subfolders.clear()
            continue
        if {"dvc.yaml", "params.yaml"} <= set(names):
            subfolders[:] = set(subfolders) - _PROJECT_OUTPUTS
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(_HIDDEN))
        yield here, sorted(name for name in names if not name.startswith(_HIDDEN))


def _make_file(name: str, path: str, archive: str | None) -> File:
    *folders, base = casefolded(name).split("/")
    stem, suffix = os.path.splitext(base)  # noqa: PTH122
    return File(name, path, archive, stem, suffix, tuple(reversed(folders)))


def _members(path: Path) -> list[tuple[str, str]]:
    """Return each archived file's name without any one wrapping folder, and its full name."""
    try:
        entries = _open_archive(str(path)).infolist()
    except _ZIP_ERRORS as error:
        raise DatasetError(f"{path}: not a whole zip archive ({error}); fetch it again") from None
    unpacked = sum(entry.file_size for entry in entries)
    if unpacked > max(_MAX_EXPANSION * path.stat().st_size, _HARMLESS_BYTES):
        raise DatasetError(
            f"{path}: unpacks to {unpacked / 1e9:.1f} GB, over {_MAX_EXPANSION} times its size; "
            "if you trust it, unpack it and give the folder"
        )
    members = []
    for entry in entries:
        name = entry.filename  # macOS writes it as UTF-8, but does not set the flag that says so
        encoded = name.encode("utf-8" if entry.flag_bits & 0x800 else "cp437")
        inside = PureWindowsPath(encoded.decode(errors="replace"))  # splits at either slash
        if inside.anchor or ".." in inside.parts:
            raise DatasetError(f"{path}: {name!r} leads outside the archive; do not trust it")
        if not name.endswith(("/", "\\")) and not any(p.startswith(_HIDDEN) for p in inside.parts):
            members.append((inside.parts, name))
    paths = {parts for parts, _ in members}
    if len(paths) < len(members):
        raise DatasetError(f"{path}: has names that repeat, or are not UTF-8; unpack it yourself")
    wrapped = len({parts[0] for parts in paths}) == 1 and min(map(len, paths)) > 1
    start = 1 if wrapped else 0
    return [("/".join(parts[start:]), name) for parts, name in sorted(members)]


def _open_archive(path: str) -> ZipFile:
    return _cached_archive(path, Path(path).stat().st_mtime_ns)


@lru_cache(maxsize=2)
def _cached_archive(path: str, _version: int) -> ZipFile:
    """Open an archive once for each version of it, since its directory is slow to read."""
    return ZipFile(path)
