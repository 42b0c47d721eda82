"""Writes files so that a reader never sees half of one, and names things by their content."""

import csv
import errno
import hashlib
import json
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, repeat
from pathlib import Path
from typing import IO, Any

from yoloforge.errors import MachineError, YoloforgeError

DIGEST_LENGTH = 16


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` if the block succeeds.

    It is on the disk before it does, so that a power cut leaves the old file or the new.
    """
    draft = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file)
        draft.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise MachineError(
            f"{path.parent}: the disk is full; make room and run again, which goes on from what "
            "was saved before"
        ) from None
    finally:
        draft.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as draft:
        draft.write_bytes(content)


def write_json(path: Path, document: object, indent: int | None = 2) -> None:
    write_bytes(path, json.dumps(document, indent=indent, allow_nan=False).encode() + b"\n")


@contextmanager
def json_list(file: IO[str]) -> Iterator[Callable[[object], object]]:
    """Write a JSON list through the function that this yields. It is closed however that ends."""
    separators = chain([""], repeat(",\n"))
    file.write("[")
    try:
        yield lambda entry: file.write(next(separators) + json.dumps(entry, allow_nan=False))
    finally:
        file.write("]\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def read_versioned(path: Path, version: int, key: str = "format") -> Any:
    """Read one of our JSON documents, which has its format's version under `key`."""
    document = read_json(path)
    found = document.get(key, 0)
    if found != version:
        remedy = "upgrade yoloforge" if found > version else "`dvc repro` writes it anew"
        raise YoloforgeError(f"{path}: has format {found}, and this reads {version}; {remedy}")
    return document


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write a table of numbers. Users' text goes in JSON, where no spreadsheet will run it."""
    with atomic_write(path) as draft, draft.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def digest(*values: object) -> str:
    """Return a short hash of plain values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:DIGEST_LENGTH]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]
