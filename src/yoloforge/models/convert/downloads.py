"""The files of the named starts: from the user's own folder, or downloaded once into a cache."""

import hashlib
import http.client
import itertools
import math
import os
import urllib.request
from pathlib import Path

import platformdirs

from yoloforge.config.named_starts import NAMED_STARTS, NamedStart
from yoloforge.errors import DownloadError
from yoloforge.utils import console
from yoloforge.utils.files import atomic_write

FOLDER_VARIABLE = "YOLOFORGE_WEIGHTS"
_TIMEOUT_S = 6
"""The longest wait for a connection, or for the next bytes."""
_MEGABYTE = 10**6
_MAX_MEGABYTES = 1000
"""Where a download is given up. The largest published file has about 300."""


def users_file(name: str) -> Path | None:
    """Return the start's file in the user's own folder, if there is one. No hash is asked of it."""
    folder = _users_folder()
    path = folder and folder / NAMED_STARTS[name].file
    return path if path and path.is_file() else None


def file_at_hand(name: str) -> Path | None:
    """Return the user's file of a start, or else the cached one if it is still as published."""
    start = NAMED_STARTS[name]
    cached = _cached(start)
    return users_file(name) or (cached if cached.is_file() and _is_intact(cached, start) else None)


def fetch(name: str) -> Path:
    """Return the file of a start, which is downloaded unless it is at hand.

    A user who keeps a folder of weights has chosen what to use, so nothing is downloaded then.
    """
    start = NAMED_STARTS[name]
    if path := file_at_hand(name):
        return path
    if folder := _users_folder():
        raise DownloadError(
            f"{name}: {FOLDER_VARIABLE} is set, and {folder} has no {start.file}",
            f"Put {start.url} there, or unset the variable to have it downloaded",
        )
    try:
        with atomic_write(_cached(start)) as draft:
            _download(start, draft)
    except (OSError, http.client.HTTPException) as error:
        raise DownloadError(
            f"could not download {name} ({getattr(error, 'reason', error)})",
            f"Try again, or put {start.url} in a folder, and name that in {FOLDER_VARIABLE}",
        ) from None
    return _cached(start)


def _download(start: NamedStart, path: Path) -> None:
    """Write the published file to `path`, and raise unless it has the published hash."""
    with (
        path.open("wb") as file,
        console.ProgressBar(f"Connecting, to download {start.file}"),
        urllib.request.urlopen(start.url, timeout=_TIMEOUT_S) as response,
    ):
        megabytes = math.ceil(response.length / _MEGABYTE) if response.length else None
        chunks = itertools.islice(iter(lambda: response.read(_MEGABYTE), b""), _MAX_MEGABYTES)
        file.writelines(console.track(chunks, f"Downloading {start.file}, MB", megabytes))
    if not _is_intact(path, start):
        raise OSError("what came is cut short or altered: its SHA-256 is not the published one")


def _is_intact(path: Path, start: NamedStart) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == start.sha256


def _cached(start: NamedStart) -> Path:
    return platformdirs.user_cache_path("yoloforge") / "weights" / start.file


def _users_folder() -> Path | None:
    folder = os.environ.get(FOLDER_VARIABLE)
    return Path(folder).expanduser().absolute() if folder else None
