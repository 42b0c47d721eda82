"""Hashes of files' contents, remembered for as long as a file is untouched."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from yoloforge.utils import console
from yoloforge.utils.files import digest, file_digest, read_json, write_json

_SETTLED_NS = 2 * 10**9
"""The age at which a file counts as settled. Before, it could change within a clock's tick."""


class FileHashes:
    """A cache of hashes, which knows a file by its ctime as well as by DVC's size and mtime.

    `unzip -o`, `rsync -a` and `cp -p` put the mtime back. No program can do that to the ctime.
    """

    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._known: dict[str, str] = read_json(cache) if cache.exists() else {}
        self._used: dict[str, str] = {}
        self._settled_before = time.time_ns() - _SETTLED_NS

    def of(self, paths: Sequence[str]) -> list[str]:
        """Return each file's hash, or an empty string where it cannot be read."""
        stamps = list(map(self._stamp, paths))
        hashes = [self._known.get(stamp, "") for stamp in stamps]
        new = [index for index, known in enumerate(hashes) if not known]
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            found = threads.map(_hash, (paths[index] for index in new))
            for index, value in zip(new, console.track(found, "Hashing", len(new)), strict=True):
                hashes[index] = value
        self._used |= {stamp: hash_ for stamp, hash_ in zip(stamps, hashes, strict=True) if stamp}
        return hashes

    def derived(self, paths: Sequence[str], inputs: object, derive: Callable[[], str]) -> str:
        """Return what `derive` makes of these files and values. It runs only if one changed."""
        stamps = list(map(self._stamp, paths))
        if (key := digest(paths, stamps, inputs)) in self._known:
            return self._known[key]
        value = derive()
        if all(stamps):
            self._used[key] = value
        return value

    def save(self) -> None:
        """Store only what this run used, so that the cache grows no larger than the dataset."""
        if self._used.keys() - self._known.keys():
            write_json(self._cache, self._used, indent=None)

    def _stamp(self, path: str) -> str:
        """Identify a file's state, or return "" if it is missing or has only just changed."""
        with suppress(OSError):
            status = os.stat(path)  # noqa: PTH116
            if status.st_ctime_ns < self._settled_before:
                return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        return ""


def _hash(path: str) -> str:
    try:
        return file_digest(Path(path))
    except OSError:  # ingest reports the file
        return ""
