"""What every reader yields, whatever the format."""

import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from yoloforge.errors import DatasetError, listing

HELD_OUT = ("val", "test")
SPLITS = ("train", *HELD_OUT)

Box = tuple[float, float, float, float]


def class_name(written: object) -> str:
    """One spelling of names that look alike: macOS writes an accent apart from its letter."""
    return unicodedata.normalize("NFC", str(written).strip())


@dataclass(frozen=True, slots=True)
class Label:
    name: str
    box: Box
    crowd: bool = False
    """A crowd or "difficult" region, which is neither an object nor background."""
    area: float | None = None
    """The area of the object's mask, where the source gives one."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Record:
    """One image and its labels."""

    file: str
    """The image's path, relative to the dataset."""
    image: Path | bytes
    labels: tuple[Label, ...]
    split: str | None = None
    size: tuple[int, int] | None = None
    """The width and height that the labels say the image has."""
    relative: bool = False
    """Whether the boxes are fractions of the image's sides, and not pixels."""
    id: int | None = None

    def encoded(self) -> bytes:
        return self.image if isinstance(self.image, bytes) else self.image.read_bytes()


@dataclass(frozen=True, slots=True)
class Finding:
    """Something amiss that need not stop the run. The message says what was done about it."""

    kind: str
    file: str
    message: str


@dataclass
class Dataset:
    """A dataset as it is read, and then as it is audited."""

    format: str
    classes: dict[str, int] = field(default_factory=dict)
    """The id of each class that the source declares. Labels may name others."""
    records: list[Record] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    """Signs of a misreading. They stop the run, but only once all have been collected."""

    def note(self, kind: str, file: str, message: str) -> None:
        self.findings.append(Finding(kind, file, message))

    def stop_on_faults(self, source: Path) -> None:
        if self.faults:
            raise DatasetError(f"{source} cannot be read as {self.format}:{listing(self.faults)}")
