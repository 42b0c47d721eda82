"""The records that every reader yields, whatever the format."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from yoloforge.errors import DatasetError, listing
from yoloforge.structures.box_formats import Box, Size

HELD_OUT = ("val", "test")
SPLITS = ("train", *HELD_OUT)

Read = Callable[[], bytes]
"""A function that returns an image file's bytes, in whichever process calls it."""


def class_name(written: object) -> str:
    """Return a class's name with its spaces and accents written in one way.

    macOS writes an accent apart from its letter.
    """
    if written is None or not (name := str(written).strip()):
        raise ValueError("a class has no name")
    return unicodedata.normalize("NFC", name).replace("\xa0", " ")


def loosely(name: str) -> str:
    """Return a key that is equal for names that differ only in case, spaces, `-` or `_`."""
    return re.sub(r"(?<=\S)[\s_-]+(?=\S)", "", unicodedata.normalize("NFKC", name).casefold())


class Label(NamedTuple):
    """One ground-truth box and its class."""

    name: str
    box: Box
    crowd: bool = False
    """Whether it is a crowd or "difficult" region, which is neither an object nor background."""
    area: float | None = None
    """The area of the object's mask, where the source gives one."""

    def __str__(self) -> str:
        return f"the {self.name} box ({', '.join(f'{round(value, 2):g}' for value in self.box)})"


class Record(NamedTuple):
    """One image and its labels, as the label file gives them."""

    file: str
    """The image's path, relative to the dataset."""
    read: Read
    labels: tuple[Label, ...]
    origin: str
    """The file that the labels came from."""
    split: str | None = None
    size: Size | None = None
    """The width and height that the labels say the image has."""
    relative: bool = False
    """Whether the boxes are fractions of the image's sides, and not pixels."""
    id: int | None = None


@dataclass(slots=True)
class CheckedImage:
    """An image that decodes, with valid boxes in pixels of the image as displayed."""

    file: str
    read: Read
    split: str
    """The split that the dataset gives it, or train where it gives none."""
    id: int | None
    size: Size
    sha256: str
    length: int
    """The file's size in bytes."""
    signature: bytes
    """The image's perceptual hash."""
    labels: tuple[Label, ...]
    leak: str | None = None
    """An image of an earlier split that this one is too like to count as unseen."""


Splits = dict[str, list[CheckedImage]]


class Finding(NamedTuple):
    """A problem that need not stop the run. The message says what was done about it."""

    kind: str
    file: str
    message: str
    box: Box | None = None
    other: str | None = None
    """The second image, where the finding is about a pair."""


@dataclass
class Dataset:
    """A dataset's records as they were read, and what reading and auditing them found."""

    format: str
    classes: dict[str, int] = field(default_factory=dict)
    """The id of each class that the source declares. Labels may name others."""
    class_file: str = ""
    """The file that declares the classes."""
    changes: Mapping[str, str | None] = field(default_factory=dict)
    """The user's `data.classes`, once it is applied."""
    source_names: Mapping[str, str] = field(default_factory=dict)
    """The name that each class had in the source, before `data.classes` was applied."""
    records: list[Record] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    missing: Counter[str] = field(default_factory=Counter)
    """The number of missing images that each label file lists."""
    faults: list[tuple[str, str]] = field(default_factory=list)
    """Signs of a misreading, by place and cause. They stop the run once all are collected."""

    def note(
        self, kind: str, file: str, message: str, box: Box | None = None, other: str | None = None
    ) -> None:
        """Record a finding."""
        self.findings.append(Finding(kind, file, message, box, other))

    def note_missing(self, image: str, label_file: str) -> None:
        """Record that a label file lists an image which does not exist."""
        message = f"labelled in {label_file}, but there is no such image; left out"
        self.note("missing_image", image, message)
        self.missing[label_file] += 1

    def note_shapes(self, image: str, kinds: Iterable[str]) -> None:
        """Record that shapes of these kinds have no box, and were skipped."""
        for kind in kinds:
            self.note(
                "other_shape", image, f"a label of the kind {kind!r} is no object's box; skipped"
            )

    def fault(self, place: object, cause: str) -> None:
        """Record a sign of a misreading, for `stop_on_faults` to raise."""
        self.faults.append((str(place), cause))

    @contextmanager
    def faults_at(self, place: object) -> Iterator[None]:
        """Record a missing or mistyped value in the block as a fault, and carry on."""
        try:
            yield
        except KeyError as error:
            self.fault(place, f"the key {error} is missing")
        except ValueError as error:
            self.fault(place, str(error))
        except (AttributeError, IndexError, OverflowError, TypeError) as error:
            self.fault(place, f"a value is not of the kind that {self.format} has ({error})")

    def stop_on_faults(self, source: object) -> None:
        """Raise if any fault was recorded.

        The error shows a few of every cause, so that a thousand of one do not hide another.
        """
        by_cause = defaultdict(list)
        for place, cause in self.faults:
            by_cause[re.sub(r"'.*'|[-.\d]+", "", cause)].append(f"{place}: {cause}")
        if by_cause:
            lines = "".join(listing(lines, most=5) for lines in list(by_cause.values())[:20])
            raise DatasetError(f"{source} cannot be read as {self.format}:{lines}")
