"""The only part of the audit that decodes images: on all cores, and once for each image."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import PIL

from yoloforge.data import images
from yoloforge.data.audit import perceptual_hash
from yoloforge.data.images import UnreadableImageError
from yoloforge.data.records import CheckedImage, Read, Record
from yoloforge.structures.box_formats import Size
from yoloforge.utils.files import digest, file_digest, read_json, write_json
from yoloforge.utils.parallel import on_all_cores


class ImageInfo(NamedTuple):
    """What decoding an image showed."""

    sha256: str
    length: int
    size: Size
    """The width and height as displayed."""
    orientation: int
    signature: bytes


class ImageScanner:
    """Decodes and compares images. With a cache, it remembers the results by their hashes."""

    def __init__(self, cache: Path | None) -> None:
        code = [
            file_digest(Path(str(file)))
            for file in (images.__file__, perceptual_hash.__file__, __file__)
        ]
        self._file = cache and cache / "scans" / f"{digest(code, PIL.__version__)}.json"
        self._known = read_json(self._file) if self._file and self._file.exists() else {}
        self._used: dict[str, Any] = {}

    def scan(self, records: Sequence[Record]) -> list[ImageInfo | str]:
        """Return what decoding each record's image shows, or why it cannot be read."""
        reads = [record.read for record in records]
        keys = (
            list(on_all_cores(_sha256_of, reads, "Hashing images"))
            if self._known
            else [""] * len(reads)
        )
        new = [index for index, key in enumerate(keys) if key not in self._known]
        scanned = on_all_cores(_scan_image, [reads[index] for index in new], "Checking images")
        entries: list[Any] = [self._known.get(key) for key in keys]
        for index, (key, entry) in zip(new, scanned, strict=True):
            keys[index] = key
            entries[index] = entry
        self._used |= {key: entry for key, entry in zip(keys, entries, strict=True) if key}
        return [
            entry if isinstance(entry, str) else _image_info(key, entry)
            for key, entry in zip(keys, entries, strict=True)
        ]

    def are_duplicates(self, pairs: Sequence[tuple[CheckedImage, CheckedImage]]) -> list[bool]:
        """Return whether each pair is one picture, saved twice."""
        keys = [first.sha256 + second.sha256 for first, second in pairs]
        new = {
            key: (first.read, second.read)
            for key, (first, second) in zip(keys, pairs, strict=True)
            if key not in self._known
        }
        verdicts = dict(
            zip(new, on_all_cores(_compare, list(new.values()), "Comparing images"), strict=True)
        )
        self._used |= {key: verdicts.get(key, self._known.get(key)) for key in keys}
        return [self._used[key] for key in keys]

    def save(self) -> None:
        """Write the cache with only what this audit used, so that it never outgrows the dataset."""
        if self._file and self._used.keys() - self._known.keys():
            write_json(self._file, self._used, indent=None)


def _image_info(sha256: str, entry: list[Any]) -> ImageInfo:
    length, width, height, orientation, signature = entry
    return ImageInfo(sha256, length, (width, height), orientation, bytes.fromhex(signature))


def _sha256_of(read: Read) -> str:
    """Return a file's hash, or an empty string if it cannot be read."""
    try:
        return hashlib.sha256(read()).hexdigest()
    except (OSError, ValueError):
        return ""


def _scan_image(read: Read) -> tuple[str, Any]:
    """Return the image's hash, and its entry in the cache."""
    try:
        encoded = read()
    except (OSError, ValueError) as error:
        return "", f"cannot be opened ({getattr(error, 'strerror', error)})"
    sha256 = hashlib.sha256(encoded).hexdigest()
    try:
        size, orientation, coarse = images.probe(encoded, perceptual_hash.SIDE)
    except UnreadableImageError as error:
        return sha256, str(error)
    return sha256, [len(encoded), *size, orientation, perceptual_hash.signature(coarse).hex()]


def _compare(reads: tuple[Read, Read]) -> bool:
    first, second = (images.decode(read()) for read in reads)
    return perceptual_hash.is_same_picture(first, second)
